"""Placing a model on the `cuda` runner."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
from collections.abc import Callable
from typing import cast

import torch

from ..errors import UnsupportedError
from ..families.bodies import Experts
from ..families.spec import ModelSpec
from ..families.wrappers import WRAPPERS
from ..modules.devices import choose_dtypes
from ..modules.source import LiveSource, Source
from ..modules.stock import has_global_hook
from ..protocol.options import LoadOptions
from ..runners.packed.admission import admit
from ..runners.triton_support import failure_of_kernels, runs_triton
from ..scheduling.memories import CacheNeeds
from .gpu_memory import measure_memory, memory_now
from .room import check_room_to_pack
from .sizing import Placement, choose_sizes, schedule_for

_LARGE_GPU_BYTES = 32 * 2**30


def admit_to_cuda(source: Source, options: LoadOptions, device: torch.device) -> ModelSpec:
    if not runs_triton(device):
        raise UnsupportedError("cuda", f"it needs an NVIDIA GPU, and the device is {device}")
    if torch.version.hip:
        raise UnsupportedError("cuda", "it needs an NVIDIA GPU, and torch is built for ROCm")
    if source.stage.of > 1:
        raise UnsupportedError("cuda", "it lacks pipeline_parallel_size")
    spec = admit(source, "cuda")
    if spec.keeps_state:
        raise UnsupportedError("cuda", "it does not implement layers that keep a state")
    if any(attention.gated for attention in spec.attentions) or any(each.shared for each in spec.find(Experts)):
        raise UnsupportedError("cuda", "it implements neither gated attention nor a shared expert")
    if source.model is not None and has_global_hook():
        raise UnsupportedError("cuda", "a forward hook is registered for all modules")
    spec.lengths.held_steady("cuda", options).choose(options)  # a bad option is refused before a long download
    return spec


def load_cuda(
    source: Source, options: LoadOptions, device: torch.device, tokens: list[int], check_cancelled: Callable[[], None]
) -> Placement:
    spec = admit_to_cuda(source, options, device)
    try:
        from ..runners.cuda.preparing import OverflowsError
    except ImportError as error:
        raise failure_of_kernels(device, error) from error
    # Quiet about the memory that float32 takes, since here the weights stay as they are stored.
    dtypes = choose_dtypes(source, device, options, quiet=options.dtype == "auto")
    *first, last = (str(own or cast(LiveSource, source).model.dtype).removeprefix("torch.") for own in dtypes)
    for dtype in first:
        with contextlib.suppress(OverflowsError):
            return _place(source, spec, dataclasses.replace(options, dtype=dtype), device, tokens, check_cancelled)
        gc.collect()  # the two copies may not fit side by side
    return _place(source, spec, dataclasses.replace(options, dtype=last), device, tokens, check_cancelled)


def _place(
    source: Source,
    spec: ModelSpec,
    options: LoadOptions,
    device: torch.device,
    tokens: list[int],
    check_cancelled: Callable[[], None],
) -> Placement:
    from ..runners.cuda.preparing import Preparer
    from ..runners.cuda.runner import CudaRunner
    from ..runners.cuda.sampler import Sampler
    from ..runners.cuda.step import Step

    memory = memory_now(device)
    check_room_to_pack(source, spec, options, gpu_bytes=memory.free)
    preparer = Preparer(spec, options, device, tokens)
    preparer.check_kernels(check_cancelled)
    model, layout = preparer.model(source, spec, check_cancelled), preparer.layout
    replays = preparer.can_replay(model)
    options = options.with_defaults(*((256, 8192) if memory.total >= _LARGE_GPU_BYTES else (128, 2048)))
    lengths = spec.lengths.held_steady("cuda", options)
    with preparer.context.running(check_cancelled):
        step = Step(model, layout, Sampler(spec.vocab_size, 1, device))
        memory = measure_memory(device, options, layout, step, lengths.choose(options))
    sizes = choose_sizes(options, lengths, CacheNeeds(layout.bytes_per_token), model.weights.packed.num_bytes, memory)
    limits, nested = schedule_for(options, sizes), source.config.model_type in WRAPPERS
    runner = CudaRunner(preparer, model, limits, sizes.context_length, options, replays=replays, nested=nested)
    return Placement(runner, limits, sizes, spec.vocab_size)
