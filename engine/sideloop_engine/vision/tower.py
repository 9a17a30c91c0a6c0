"""A model's image processor and vision tower."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
import transformers
from numpy.typing import NDArray

from ..errors import LoadError
from ..modules.devices import choose_dtypes
from ..modules.language_source import LanguageSource
from ..modules.pretrained import build_from_tensors
from ..protocol.options import LoadOptions
from ..runners.base import Spawn
from ..runners.eager.context import set_own_thread_count
from ..runners.eager.starvation import Starvation
from ..system import hardware
from .eager import EagerEncoder
from .families import VISION_FAMILIES, Inputs
from .fused.encoder import FusedEncoder
from .fused.packing import pack, packable_side
from .layout import ImageMarks
from .picture import Picture


class Encoder(Protocol):
    """From what the image processor gives to embeddings."""

    def started(self, spawn: Spawn) -> contextlib.AbstractContextManager[None]: ...

    def encode(self, inputs: Inputs, between_layers: Callable[[], None]) -> NDArray[Any]: ...


class Tower:
    """Made in two steps, so that a bad processor is refused before a long download."""

    def __init__(self, source: LanguageSource, tokenizer: Any, options: LoadOptions) -> None:
        # Before transformers reads them, since it does not say where a damaged one is wrong.
        for kind in ("preprocessor", "processor"):
            source.read_json(f"{kind}_config.json")
        self.processor, self._options, config = _read_processor(source, options), options, source.whole_config
        token = tokenizer.convert_ids_to_tokens(config.image_token_id)
        if not _is_one_token(tokenizer, token):
            raise LoadError(f"The tokenizer of {source.name!r} lacks the image token, {config.image_token_id}.")
        self.family = family = VISION_FAMILIES[config.model_type](config, self.processor, token)
        if not _is_one_token(tokenizer, family.marker):
            raise LoadError(f"The tokenizer of {source.name!r} lacks {family.marker}.")
        ids = tokenizer.convert_tokens_to_ids(family.marker), config.image_token_id
        self.marks = ImageMarks(family.marker, family.placeholder, family.margin, family.axes, family.two_way, *ids)

    def load(self, source: LanguageSource, tensors: dict[str, torch.Tensor], runner: str, device: torch.device) -> None:
        """`runner` and `device` are the language model's."""
        self._threads = self._options.num_threads or hardware.default_threads()
        if runner == "fused" and (side := packable_side(source.whole_config, self.processor)):
            model = _build(source, tensors, _exact_dtype(tensors))
            weights = pack(model.model, side, bool(self._options.quantization), source.files.check_cancelled)
            self.encoder: Encoder = FusedEncoder(weights, self._threads, source.files.check_cancelled)
            return
        # On a CPU, 16-bit products are slow, whatever the language model's weights are rounded to.
        dtype = choose_dtypes(source, device, LoadOptions() if device.type == "cpu" else self._options, quiet=True)[-1]
        assert dtype is not None
        self.encoder = EagerEncoder(_build(source, tensors, dtype), self.family, device, dtype)

    @contextlib.contextmanager
    def started(self, spawn: Spawn) -> Iterator[None]:
        """On the thread that will call `encode`."""
        self._starvation = Starvation()
        set_own_thread_count(self._threads, spawn)
        with self.encoder.started(spawn):
            yield

    def encode(self, picture: Picture, check_wanted: Callable[[], None]) -> NDArray[Any]:
        """A float32 row for each of the image's tokens. `check_wanted` is called often."""

        def between_layers() -> None:
            check_wanted()
            if self._options.adapt_switch_interval:
                self._starvation.look()

        try:
            return self.encoder.encode(self.processor(images=[picture.to_pil()], return_tensors="pt"), between_layers)
        finally:
            self._starvation.rest()


def _build(source: LanguageSource, tensors: dict[str, torch.Tensor], dtype: torch.dtype) -> Any:
    config = copy.deepcopy(source.whole_config)
    text = config.text_config  # the class insists on a language model, so it gets one of no size
    for each in (config, text):
        vars(each).pop("quantization_config", None)  # the tower's tensors come as floats
    text.num_hidden_layers, text.vocab_size, text.pad_token_id = 0, 1, None
    if getattr(text, "layer_types", None):
        text.layer_types = []
    maker = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    return build_from_tensors(maker, source.files, config, dtype, tensors)


def _exact_dtype(tensors: dict[str, torch.Tensor]) -> torch.dtype:
    dtypes = {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point() and tensor.numel()}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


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
