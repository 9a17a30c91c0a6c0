"""How each family of vision models expands an image in tokens, and calls its tower.

An expansion follows from the image's size alone, so that a call need not wait for any pixel to be processed.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..errors import LoadError

Inputs = Mapping[str, Any]


class Expansion(NamedTuple):
    text: str  # takes the place of the marker
    grid: tuple[int, int] | None = None  # rows and columns, if the tokens' positions follow them


class VisionFamily:
    _PLACEHOLDER = "{}"
    axes: tuple[int, ...] = ()  # with three-axis positions, the axis of each rotary frequency
    two_way = False  # an image's tokens attend to each other, the later ones too
    margin = ""  # text that goes on both sides of the marker

    def __init__(self, config: Any, processor: Any, image_token: str) -> None:
        """`processor` is the model's image processor."""
        self._processor, self._token = processor, image_token
        self.marker = image_token  # the one token that stands for an image until it is expanded
        self.placeholder = self._PLACEHOLDER.format(image_token)  # what its own chat template writes for an image

    def expand(self, width: int, height: int) -> Expansion:
        raise NotImplementedError

    def pieces(self, inputs: Inputs) -> Iterator[Inputs]:
        """The keywords of each call of `get_image_features` for one image."""
        yield inputs


class Idefics3(VisionFamily):
    """And SmolVLM: square tiles in rows, and then the whole image as one more."""

    def __init__(self, config: Any, processor: Any, image_token: str) -> None:
        super().__init__(config, processor, image_token)
        side, tile = processor.size["longest_edge"], processor.max_image_size["longest_edge"]
        if processor.do_image_splitting and (side % tile or not processor.do_resize):
            raise LoadError(f"Images must be resized to whole tiles, so size must be a multiple of {tile}, not {side}.")
        self._tile = image_token * ((tile // config.vision_config.patch_size) ** 2 // config.scale_factor**2)

    def expand(self, width: int, height: int) -> Expansion:
        _, rows, columns = self._processor.get_number_of_image_patches(height, width, {})
        edge, several = "<fake_token_around_image>", rows * columns > 1
        lines = [
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{self._tile}" for column in range(columns)) + "\n"
            for row in range(rows if several else 0)
        ]
        return Expansion("".join(lines) + "\n" * several + f"{edge}<global-img>{self._tile}{edge}")

    def pieces(self, inputs: Inputs) -> Iterator[Inputs]:
        # One tile's activations stay in the CPU's caches, and a cancel waits for one layer of one tile.
        for tile in range(inputs["pixel_values"].shape[1]):
            yield {name: values[:, tile : tile + 1] for name, values in inputs.items()}


class Llava(VisionFamily):
    _PLACEHOLDER = "{}\n"

    def __init__(self, config: Any, processor: Any, image_token: str) -> None:
        super().__init__(config, processor, image_token)
        tower = config.vision_config
        if tower.model_type not in ("clip_vision_model", "siglip_vision_model"):
            raise LoadError(f"LLaVA is supported with a CLIP or SigLIP tower, and this one has {tower.model_type!r}.")
        extra = (tower.model_type == "clip_vision_model") - (config.vision_feature_select_strategy == "default")
        self._count = (tower.image_size // tower.patch_size) ** 2 + extra

    def expand(self, width: int, height: int) -> Expansion:
        if max(width, height) > 200 * min(width, height):  # its short side would be stretched to the tower's size
            raise ValueError("its long side must be at most 200 times its short one")
        return Expansion(self._token * self._count)


class QwenVL(VisionFamily):
    _PLACEHOLDER = "<|vision_start|>{}<|vision_end|>"

    def __init__(self, config: Any, processor: Any, image_token: str) -> None:
        super().__init__(config, processor, image_token)
        self.axes = self._axes(config.text_config)
        if not processor.do_resize:
            raise LoadError("Images must be resized to whole patches, so do_resize must be True.")

    @staticmethod
    def _axes(config: Any) -> tuple[int, ...]:
        sections = config.rope_parameters.get("mrope_section", (16, 24, 24))
        return tuple(index % 3 for index, count in enumerate(sections) for _ in range(count))

    def expand(self, width: int, height: int) -> Expansion:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        cell, size = self._processor.patch_size * self._processor.merge_size, self._processor.size
        height, width = smart_resize(height, width, cell, size["shortest_edge"], size["longest_edge"])
        rows, columns = height // cell, width // cell
        return Expansion(self._token * (rows * columns), (rows, columns))


class Qwen35(QwenVL):
    @staticmethod
    def _axes(config: Any) -> tuple[int, ...]:
        """They take turns, and time has those that rows and columns leave."""
        sections = config.rope_parameters.get("mrope_section", (11, 11, 10))
        return tuple(index % 3 if index // 3 < sections[index % 3] else 0 for index in range(config.head_dim // 2))


class Gemma3(VisionFamily):
    two_way, margin = True, "\n\n"

    def __init__(self, config: Any, processor: Any, image_token: str) -> None:
        super().__init__(config, processor, image_token)
        if processor.do_pan_and_scan:
            raise LoadError("Images are read whole, so do_pan_and_scan must be False.")
        self.marker = self.placeholder = "<start_of_image>"
        self._expansion = Expansion(self.marker + image_token * config.mm_tokens_per_image + "<end_of_image>")

    def expand(self, width: int, height: int) -> Expansion:
        return self._expansion


VISION_FAMILIES: dict[str, type[VisionFamily]] = {
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
    "llava": Llava,
    "qwen2_vl": QwenVL,
    "qwen2_5_vl": QwenVL,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35,
    "gemma3": Gemma3,
}
SUPPORTED = "SmolVLM, Idefics3, LLaVA, Qwen2-VL, Qwen2.5-VL, Qwen3.5 and Gemma 3"
