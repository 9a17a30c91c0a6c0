"""Choosing between the `paged` and the `native` runner, by trying the model out."""

from __future__ import annotations

import gc
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
import transformers

from ..checkpoints.files import untrusted_code
from ..errors import LoadError, UnsupportedError
from ..families.lengths import Lengths, read_lengths
from ..families.registry import is_class_or_its_base
from ..modules.copies import ModelCopy
from ..modules.devices import choose_dtypes
from ..modules.source import FileSource, LiveSource, Source
from ..modules.staging import check_boundaries
from ..protocol.options import LoadOptions
from ..protocol.plan import Chunk, Sample, Sampling
from ..runners.eager.context import DeviceContext
from ..runners.eager.probing import PROBE_LENGTH
from ..runners.eager.runner import EagerRunner
from ..runners.eager.trial import Trial
from ..runners.native.backend import NativeBackend
from ..runners.paged.backend import PagedBackend, admit
from ..scheduling.memories import CacheNeeds
from ..system.progress import notify, size_text
from ..vision.families import SUPPORTED
from .gpu_memory import measure_memory, measure_steps
from .room import check_room_to_copy
from .sizing import Placement, choose_sizes, schedule_for

_NATIVE_SEATS = 8  # its sequences take turns, so more would only make each wait longer


def load_eager(
    source: Source,
    options: LoadOptions,
    device: torch.device,
    probe_tokens: list[int],
    check_cancelled: Callable[[], None],
) -> Placement:
    config = source.config
    if isinstance(source, FileSource):
        check_is_causal(source.name, config, options.trust_remote_code)
    lengths = read_lengths(config.get_text_config(decoder=True))
    lengths.choose(options)  # a bad option is refused before a long download
    if device.type == "cpu":
        from ..runners.compiling import compile_kernels

        compile_kernels(check_cancelled)
    trial = Trial(DeviceContext(device), probe_tokens, check_cancelled)
    dtypes = choose_dtypes(source, device, options)
    _check_cache_dtype(dtypes, source, options)
    if isinstance(source, FileSource) and dtypes[0]:
        check_room_to_copy(source, device, dtypes[0])
    if source.stage.of > 1:
        if options.runner == "native":
            raise UnsupportedError("native", "it lacks pipeline_parallel_size")
        model_copy = trial.model_copy(source, dtypes[0])
        with trial.running():
            check_boundaries(model_copy.module, torch.tensor(probe_tokens, device=device))
        return _place_paged(trial, model_copy, lengths, options)
    model_copy = _finite_copy(trial, source, dtypes)
    if options.runner == "native":
        return _place_native(trial, model_copy, lengths, options)
    try:
        return _place_paged(trial, model_copy, lengths, options)
    except UnsupportedError as error:
        if options.runner == "paged":
            raise
        reason = str(error)
    return _place_native(trial, model_copy, lengths, options)._replace(reason=reason)


def _check_cache_dtype(dtypes: list[torch.dtype | None], source: Source, options: LoadOptions) -> None:
    """These runners keep keys and values as the model makes them."""
    own = {str(dtype or cast(LiveSource, source).model.dtype).removeprefix("torch.") for dtype in dtypes}
    if options.kv_cache_dtype != "auto" and own != {options.kv_cache_dtype}:
        raise LoadError(
            f"kv_cache_dtype is {options.kv_cache_dtype!r}, and off the fused runner the cache has the weights' type. "
            f"Drop it, or pass dtype={options.kv_cache_dtype!r} too."
        )


def _finite_copy(trial: Trial, source: Source, dtypes: list[torch.dtype | None]) -> ModelCopy:
    for dtype in dtypes[:-1]:
        model_copy = trial.model_copy(source, dtype)
        with trial.running():
            tokens = torch.tensor([trial.tokens[:PROBE_LENGTH]], device=model_copy.device)
            if model_copy.module(input_ids=tokens, return_dict=True).logits.amax().isfinite():
                return model_copy
        notify(f"{source.name!r} overflows float16, so it takes {size_text(2 * model_copy.num_bytes)} in float32.")
        del model_copy
        gc.collect()  # the two copies may not fit side by side
    return trial.model_copy(source, dtypes[-1])


def _place_paged(trial: Trial, model_copy: ModelCopy, lengths: Lengths, options: LoadOptions) -> Placement:
    lengths = lengths.held_steady("paged", options)
    model = admit(trial, model_copy, options.block_size, lengths.choose(options))
    options = options.with_defaults(*((256, 8192) if model_copy.device.type == "cuda" else ()))
    with trial.running():
        memory = measure_memory(model_copy.device, options, model.layout, model.forward, lengths.choose(options))
    sizes = choose_sizes(options, lengths, CacheNeeds(model.layout.bytes_per_token), model_copy.num_bytes, memory)
    limits = schedule_for(options, sizes)
    context = DeviceContext(model_copy.device)
    with context.running():
        backend = PagedBackend(trial, model, limits, sizes.context_length)
    return Placement(EagerRunner(backend, context, options, limits.max_logit_rows), limits, sizes, backend.vocab_size)


def _place_native(trial: Trial, model_copy: ModelCopy, lengths: Lengths, options: LoadOptions) -> Placement:
    if options.enable_prefix_caching:
        raise LoadError("This model runs on the native runner, which lacks prefix caching. Drop enable_prefix_caching.")
    backend = NativeBackend(trial, model_copy, may_chunk=lengths.choose(options) <= lengths.steady)
    options = options.with_defaults(_NATIVE_SEATS)
    num_tokens = min(options.max_num_batched_tokens, lengths.choose(options))
    with trial.running():
        memory = measure_steps(model_copy.device, options, partial(_native_step, backend, num_tokens))
    sizes = choose_sizes(options, lengths, CacheNeeds(backend.bytes_per_token), model_copy.num_bytes, memory)
    limits = schedule_for(options, sizes, shares_prefixes=False)
    context = DeviceContext(model_copy.device)
    return Placement(EagerRunner(backend, context, options, limits.max_logit_rows), limits, sizes, backend.vocab_size)


def _native_step(backend: NativeBackend, num_tokens: int) -> torch.Tensor:
    logits, _ = backend.run([Chunk([0] * num_tokens, 0, (), Sample(Sampling(), prompt_length=num_tokens))], {})
    backend.release()
    assert logits is not None
    return logits


def check_is_causal(name: str, config: Any, trust_remote_code: bool) -> None:
    """transformers would put a fresh head on a classifier, or its own code in place of a model's, and say little."""
    own_code = (getattr(config, "auto_map", None) or {}).get("AutoModelForCausalLM")
    if own_code and trust_remote_code:
        return
    if config.is_encoder_decoder:
        raise LoadError(f"{name!r} is an encoder-decoder model, and only causal language models are supported.")
    built_in: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if own_code and own_code.rpartition(".")[2] != getattr(built_in, "__name__", None):
        raise untrusted_code(name)
    if built_in is None and hasattr(config, "vision_config"):
        raise LoadError(
            f"{name!r} is a vision model of model_type={config.model_type!r}, which is not supported. {SUPPORTED} are."
        )
    if built_in is None:
        raise LoadError(f"{name!r} has model_type={config.model_type!r}, which is not a causal language model.")
    classes = [getattr(transformers, architecture, built_in) for architecture in config.architectures or ()]
    is_built_in = any(is_class_or_its_base(kind.__name__, built_in.__name__, config) for kind in classes)
    if classes and not is_built_in and not any(kind.can_generate() for kind in classes):
        raise LoadError(f"{name!r} is a {config.architectures[0]}, which is not a causal language model.")
