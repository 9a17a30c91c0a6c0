"""Finding the first runner that accepts a model."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from ..checkpoints.nesting import quantization_of
from ..errors import LoadError, UnsupportedError
from ..families.lengths import Lengths
from ..families.wrappers import WRAPPERS
from ..modules.devices import choose_device
from ..modules.gguf_source import GgufSource
from ..modules.source import FileSource, Source
from ..modules.stock import has_global_hook
from ..protocol.options import LoadOptions
from ..scheduling.memories import CacheNeeds
from .room import check_room_to_pack
from .sizing import Memory, Placement, choose_sizes

if TYPE_CHECKING:
    from sideloop_kernels.cpu.matrix import Matrix

    from ..runners.fused.drafting import DraftModel
    from ..runners.packed.weights import PackedWeights
    from .prepared.cache import ModelCache


def place(
    source: Source,
    options: LoadOptions,
    probe_tokens: list[int],
    check_cancelled: Callable[[], None],
    cache: ModelCache | None = None,
    draft: DraftModel | None = None,
) -> Placement:
    device, asked = choose_device(source, options), options.kernel_option
    on_cuda = tries_cuda(source, options, device.type)
    if asked and not (on_cuda or options.allows_fused):
        other = f"device={options.device!r}" if options.runner in ("auto", "fused") else f"runner={options.runner!r}"
        needed = "the fused runner, on the CPU" if options.needs_fused else "the fused runner or the cuda runner"
        raise LoadError(f"{asked} needs {needed}. Drop it, or {other}.")
    if options.runner == "fused" and options.device not in ("auto", "cpu"):
        raise UnsupportedError("fused", f"it runs on the CPU, and device is {options.device!r}")
    reason = None if options.runner == "auto" else f"runner={options.runner!r} was asked for"
    if on_cuda:
        from .cuda import load_cuda

        try:
            return load_cuda(source, options, device, probe_tokens, check_cancelled)
        except (LoadError, torch.OutOfMemoryError) as error:
            has_host = asked and options.allows_fused  # which may have the room that the GPU lacks
            if options.runner == "cuda" or not (has_host or isinstance(error, UnsupportedError)):
                raise
            if asked and not options.allows_fused:
                raise LoadError(f"{asked} needs the cuda runner here, and {error}. Drop it, or device=.") from None
            reason = _why_not_cuda(error)
    if tries_fused(source, options, device.type):
        try:
            return _place_fused(source, options, check_cancelled, cache, draft)._replace(
                reason=reason if on_cuda else None
            )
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
    return placement._replace(reason=", and ".join(filter(None, (reason, placement.reason))) or None)


def _why_not_cuda(error: Exception) -> str:
    if isinstance(error, UnsupportedError):
        return str(error).rstrip(".")
    if not isinstance(error, LoadError):
        return "the GPU ran out of memory"
    cause = str(error).partition(". ")[0].rstrip(".")  # the rest is advice for a load that has failed
    return str(UnsupportedError("cuda", cause[:1].lower() + cause[1:]))


def tries_cuda(source: Source, options: LoadOptions, device_type: str) -> bool:
    if options.needs_fused or options.runner != "auto" or device_type != "cuda" or source.stage.of > 1:
        return options.runner == "cuda" and not options.needs_fused
    if options.quantization:  # an optional tower joins only on `fused`, which has this option too
        return options.device != "auto" or source.config.model_type not in WRAPPERS
    return source.model is None  # `paged` shares a live model's weights, and this would copy them


def tries_fused(source: Source, options: LoadOptions, device_type: str) -> bool:
    beats_mps = device_type == "mps" and options.device == "auto" and source.model is None
    return options.needs_kernels or (options.runner == "auto" and (device_type == "cpu" or beats_mps))


def _fused_declines(source: Source) -> bool:
    from ..runners.packed.admission import admit

    try:
        admit(source)
    except UnsupportedError:
        return True
    return False


def _place_fused(
    source: Source,
    options: LoadOptions,
    check_cancelled: Callable[[], None],
    cache: ModelCache | None,
    draft: DraftModel | None,
) -> Placement:
    from ..runners.fused.matrices import HostMatrices
    from ..runners.packed.admission import admit
    from ..runners.packed.reading import read_weights
    from .fused import FusedSetup

    spec, is_live = admit(source), source.model is not None
    if is_live and has_global_hook() and not options.needs_kernels:
        raise UnsupportedError("fused", "a forward hook is registered for all modules")
    setup = FusedSetup(spec, options, draft, is_gguf=isinstance(source, GgufSource))
    _check_cache_fits(source, setup.options, setup.lengths, setup.needs)
    check_room_to_pack(source, spec, options)

    def pack() -> PackedWeights[Matrix]:
        return read_weights(source, spec, options, check_cancelled, HostMatrices())  # whose arena goes with them

    if cache and isinstance(source, FileSource):
        source.stored  # noqa: B018 - downloads them
        weights, is_mapped = cache.weights_or(pack, spec, check_cancelled)
    else:
        weights, is_mapped = pack(), False
    is_nested = source.config.model_type in WRAPPERS
    return setup.start(weights, check_cancelled, is_nested=is_nested, is_mapped=is_mapped, is_live=is_live)


def _check_cache_fits(source: Source, options: LoadOptions, lengths: Lengths, needs: CacheNeeds) -> None:
    """Without the weights, so that a bad option is refused before a long download."""
    try:
        choose_sizes(options, lengths, needs, 0, Memory.of_host())
    except LoadError as error:
        dtype = str(source.model.dtype) if source.model is not None and options.dtype == "auto" else options.dtype
        if options.needs_kernels or options.kv_cache_dtype != "auto" or not dtype.endswith("16"):
            raise
        choose_sizes(options, lengths, CacheNeeds(needs.without_window().bytes_per_token // 2), 0, Memory.of_host())
        raise UnsupportedError("fused", "its cache is in float32, and only one in 16 bits fits") from error
