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

    placement = load_eager(source, options, device, probe_tokens, check_cancelled)
    if device.type == "cuda" and placement.runner.name == "paged":
        return placement  # the fastest there
    return placement._replace(reason=", and ".join(filter(None, (reason, placement.reason))) or None)


def _place_fused(source: Source, options: LoadOptions, check_cancelled: Callable[[], None]) -> Placement:
    from ..runners.fused.admission import admit
    from ..runners.fused.cache import cache_needs
    from ..runners.fused.runner import FusedRunner
    from ..runners.fused.weights import read_weights

    spec = admit(source)
    lengths = spec.lengths.held_steady("fused", options)
    needs = cache_needs(spec, lengths.choose(options))
    # Sized once without the weights, so that a bad option is refused before a long download.
    choose_sizes(options, lengths, needs, 0, Memory.of_host())
    weights = read_weights(source, spec, options, check_cancelled)
    sizes = choose_sizes(options, lengths, needs, weights.num_bytes, Memory.of_host())
    limits = dataclasses.replace(
        schedule_for(options, sizes),
        speculative=options.speculative is not False,
        max_passes=_MAX_PASSES if source.stage.of == 1 else 1,
        window=needs.window,
        only_window=bool(needs.window and not needs.bytes_per_token),
    )
    return Placement(FusedRunner(spec, weights, limits, options, check_cancelled), limits, sizes, spec.vocab_size)
