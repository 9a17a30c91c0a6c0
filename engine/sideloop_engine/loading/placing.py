"""Finding the first runner that accepts a model."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from ..errors import LoadError, UnsupportedError
from ..families.lengths import Lengths
from ..families.wrappers import WRAPPERS
from ..modules.devices import choose_device
from ..modules.gguf_source import GgufSource
from ..modules.source import Source, quantization_of
from ..modules.stock import has_global_hook
from ..protocol.options import LoadOptions
from ..scheduling.memories import CacheNeeds
from .room import check_room_to_pack
from .sizing import Memory, Placement, choose_sizes, schedule_for

_MAX_PASSES = 8


def place(
    source: Source, options: LoadOptions, probe_tokens: list[int], check_cancelled: Callable[[], None]
) -> Placement:
    asked = options.fused_option
    if asked and (options.runner not in ("auto", "fused") or options.device not in ("auto", "cpu")):
        other = f"device={options.device!r}" if options.runner in ("auto", "fused") else f"runner={options.runner!r}"
        raise LoadError(f"{asked} needs the fused runner, on the CPU. Drop it, or {other}.")
    device = choose_device(source, options)
    beats_mps = device.type == "mps" and options.device == "auto" and source.model is None
    if options.runner == "fused" and options.device not in ("auto", "cpu"):
        raise UnsupportedError("fused", f"it runs on the CPU, and device is {options.device!r}")
    reason = None if options.runner == "auto" else f"runner={options.runner!r} was asked for"
    if options.needs_fused or (options.runner == "auto" and (device.type == "cpu" or beats_mps)):
        try:
            return _place_fused(source, options.with_defaults(), check_cancelled)
        except UnsupportedError as error:
            if asked:
                raise LoadError(f"{asked} needs the fused runner, and {error}. Drop the option.") from None
            if options.runner == "fused":
                raise
            reason = str(error)
    from .eager import load_eager  # transformers' model code takes seconds to import

    try:
        placement = load_eager(source, options, device, probe_tokens, check_cancelled)
    except ImportError as error:
        if not quantization_of(source.config) or _fused_declines(source):
            raise
        way_out = 'With device="cpu", the fused runner needs no extra package.'
        raise LoadError(f"{source.name!r} is quantized, and transformers says: {error} {way_out}") from error
    if device.type == "cuda" and placement.runner.name == "paged":
        return placement  # the fastest there
    return placement._replace(reason=", and ".join(filter(None, (reason, placement.reason))) or None)


def _fused_declines(source: Source) -> bool:
    from ..runners.fused.admission import admit

    try:
        admit(source)
    except UnsupportedError:
        return True
    return False


def _place_fused(source: Source, options: LoadOptions, check_cancelled: Callable[[], None]) -> Placement:
    from ..runners.fused.admission import admit
    from ..runners.fused.cache import cache_needs
    from ..runners.fused.runner import FusedRunner
    from ..runners.fused.weights import read_weights

    spec = admit(source)
    if options.kv_cache_dtype == "auto" and (options.quantization == "int4" or isinstance(source, GgufSource)):
        options = dataclasses.replace(options, kv_cache_dtype="float16")
    if source.model is not None and has_global_hook() and not options.needs_fused:
        raise UnsupportedError("fused", "a forward hook is registered for all modules")
    lengths = spec.lengths.held_steady("fused", options)
    needs = cache_needs(spec, lengths.choose(options), options.fused_cache_dtype)
    _check_cache_fits(source, options, lengths, needs)
    check_room_to_pack(source, spec, options)
    weights = read_weights(source, spec, options, check_cancelled)
    sizes = choose_sizes(options, lengths, needs, weights.num_bytes, Memory.of_host())
    if source.model is not None and needs.window and not (options.needs_fused or options.max_model_len):
        # It may be handed over to a runner that keeps every token, and the context must then stay as it is.
        plain = choose_sizes(options, lengths, needs.without_window(), weights.num_bytes, Memory.of_host())
        if plain.context_length < sizes.context_length:
            sizes = dataclasses.replace(
                sizes, context_length=plain.context_length, how_to_lengthen=plain.how_to_lengthen
            )
    limits = dataclasses.replace(
        schedule_for(options, sizes),
        speculative=options.speculative is not False,
        max_passes=_MAX_PASSES if source.stage.of == 1 else 1,
        window=needs.window,
        only_window=bool(needs.window and not needs.bytes_per_token),
    )
    runner = FusedRunner(spec, weights, limits, options, check_cancelled, nested=source.config.model_type in WRAPPERS)
    return Placement(runner, limits, sizes, spec.vocab_size)


def _check_cache_fits(source: Source, options: LoadOptions, lengths: Lengths, needs: CacheNeeds) -> None:
    """Without the weights, so that a bad option is refused before a long download."""
    try:
        choose_sizes(options, lengths, needs, 0, Memory.of_host())
    except LoadError as error:
        dtype = str(source.model.dtype) if source.model is not None and options.dtype == "auto" else options.dtype
        if options.needs_fused or options.kv_cache_dtype != "auto" or not dtype.endswith("16"):
            raise
        choose_sizes(options, lengths, CacheNeeds(needs.without_window().bytes_per_token // 2), 0, Memory.of_host())
        raise UnsupportedError("fused", "its cache is in float32, and only one in 16 bits fits") from error
