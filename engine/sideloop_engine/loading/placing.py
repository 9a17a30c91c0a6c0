"""Finding the first runner that accepts a model."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from ..errors import LoadError, UnsupportedError
from ..modules.devices import choose_device
from ..modules.source import Source
from ..protocol.options import LoadOptions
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
    if options.needs_fused or (options.runner == "auto" and (device.type == "cpu" or beats_mps)):
        try:
            return _place_fused(source, options.with_defaults(), check_cancelled)
        except UnsupportedError as error:
            if asked:
                raise LoadError(f"{asked} needs the fused runner, and {error}. Drop the option.") from None
            if options.runner == "fused":
                raise
    from .eager import load_eager  # transformers' model code takes seconds to import

    return load_eager(source, options, device, probe_tokens, check_cancelled)


def _place_fused(source: Source, options: LoadOptions, check_cancelled: Callable[[], None]) -> Placement:
    from ..runners.compiling import compile_kernels
    from ..runners.fused.admission import admit
    from ..runners.fused.runner import FusedRunner
    from ..runners.fused.weights import read_weights

    spec = admit(source)
    bytes_per_token = 4 * spec.cached_values_per_token
    # Sized once without the weights, so that a bad option is refused before a long download.
    choose_sizes(options, spec.lengths, bytes_per_token, 0, Memory.of_host())
    weights = read_weights(source, spec, options, check_cancelled)
    sizes = choose_sizes(options, spec.lengths, bytes_per_token, weights.num_bytes, Memory.of_host())
    limits = dataclasses.replace(
        schedule_for(options, sizes),
        speculative=options.speculative is not False,
        max_passes=_MAX_PASSES if source.stage.of == 1 else 1,
    )
    compile_kernels(check_cancelled, {matrix.storage for matrix in weights.matrices.values()})
    return Placement(FusedRunner(spec, weights, limits, options), limits, sizes, spec.vocab_size)
