"""A model's image processor and vision tower."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import torch
import transformers
from numpy.typing import NDArray

from ..errors import LoadError
from ..modules.copies import make_copy
from ..modules.devices import choose_dtypes
from ..modules.language_source import LanguageSource
from ..modules.mps import give_way
from ..modules.pretrained import build_from_tensors
from ..protocol.options import LoadOptions
from ..runners.base import Spawn
from ..runners.eager.context import DeviceContext, hook_layers, set_own_thread_count
from ..runners.eager.starvation import Starvation
from ..system import hardware
from .families import VISION_FAMILIES
from .layout import ImageMarks
from .picture import Picture
from .slicing import Slicing


class Tower:
    """Made in two steps, so that a bad processor is refused before a long download."""

    def __init__(self, source: LanguageSource, tokenizer: Any, options: LoadOptions) -> None:
        # Before transformers reads them, since it does not say where a damaged one is wrong.
        stored = [source.read_json(f"{kind}_config.json") for kind in ("preprocessor", "processor")]
        self.processor, self._options, config = _read_processor(source, options), options, source.whole_config
        token = tokenizer.convert_ids_to_tokens(config.image_token_id)
        if not _is_one_token(tokenizer, token):
            raise LoadError(f"The tokenizer of {source.name!r} lacks the image token, {config.image_token_id}.")
        self.family = family = VISION_FAMILIES[config.model_type](config, self.processor, token)
        if not _is_one_token(tokenizer, family.marker):
            raise LoadError(f"The tokenizer of {source.name!r} lacks {family.marker}.")
        ids = tokenizer.convert_tokens_to_ids(family.marker), config.image_token_id
        self.marks = ImageMarks(family.marker, family.placeholder, family.margin, family.axes, family.two_way, *ids)
        self.description = [*stored, options.mm_processor_kwargs]

    def load(self, source: LanguageSource, tensors: dict[str, torch.Tensor], device: torch.device) -> None:
        # On a CPU, 16-bit products are slow, whatever the language model's weights are rounded to.
        dtype = choose_dtypes(source, device, LoadOptions() if device.type == "cpu" else self._options, quiet=True)[-1]
        assert dtype is not None
        config = copy.deepcopy(source.whole_config)
        text = config.text_config  # the class insists on a language model, so it gets one of no size
        for each in (config, text):
            vars(each).pop("quantization_config", None)  # the tower's tensors come as floats
        text.num_hidden_layers, text.vocab_size, text.pad_token_id = 0, 1, None
        if getattr(text, "layer_types", None):
            text.layer_types = []
        maker = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
        model = build_from_tensors(maker, source.files, config, dtype, tensors)
        self._model = make_copy(model, {}, (), device, None, cast_to=dtype, private=True).module
        hook_layers(self._model)
        self._context, self._dtype = DeviceContext(device), dtype
        if self._context.stream is not None:
            self._context.stream.wait_stream(torch.cuda.current_stream(device))

    def start(self, spawn: Spawn) -> None:
        """On the thread that will call `encode`."""
        self._starvation = Starvation()
        set_own_thread_count(self._options.num_threads or hardware.default_threads(), spawn)

    def encode(self, picture: Picture, check_wanted: Callable[[], None]) -> NDArray[Any]:
        """A float32 row for each of the image's tokens. `check_wanted` is called often."""

        def between_layers() -> None:
            check_wanted()
            give_way(self._context.device)
            if self._options.adapt_switch_interval:
                self._starvation.look()

        rows, inputs = [], self.processor(images=[picture.to_pil()], return_tensors="pt")
        slicing = Slicing(between_layers) if self._context.device.type == "cpu" else contextlib.nullcontext()
        try:
            with self._context.running(between_layers), slicing:
                tensors = {
                    name: value.to(self._context.device, self._dtype if value.is_floating_point() else None)
                    for name, value in inputs.items()
                    if name.startswith(("pixel_", "image_grid"))
                }
                for piece in self.family.pieces(tensors):
                    features = self._model.get_image_features(**piece, return_dict=True).pooler_output
                    rows += [part.reshape(-1, part.shape[-1]).float().cpu() for part in features]
                embeddings: NDArray[Any] = torch.cat(rows).numpy()
                return embeddings
        finally:
            self._starvation.rest()


def _is_one_token(tokenizer: Any, text: str | None) -> bool:
    return (
        text is not None and tokenizer.backend_tokenizer.encode(2 * text, add_special_tokens=False).tokens == [text] * 2
    )


def _read_processor(source: LanguageSource, options: LoadOptions) -> Any:
    settings = dict(options.mm_processor_kwargs or {})
    if "size" in settings and source.whole_config.model_type.startswith("qwen"):
        settings = {"min_pixels": None, "max_pixels": None} | settings  # the stored ones would overrule it
    try:
        with source.files.for_transformers() as folder:
            processor = transformers.AutoImageProcessor.from_pretrained(
                folder, trust_remote_code=options.trust_remote_code, **copy.deepcopy(settings)
            )
    except Exception as error:
        raise LoadError(f"The image processor of {source.name!r} could not be loaded: {error}") from error
    if unknown := settings.keys() - processor.valid_kwargs.__annotations__.keys():
        raise LoadError(f"mm_processor_kwargs has {min(unknown)!r}, which {type(processor).__name__} does not take.")
    return processor
