"""Having each stage load its layers, and joining them up."""

from __future__ import annotations

import dataclasses
import itertools
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ..errors import EngineError, LoadError
from ..loading.identity import describe_copy
from ..loading.sizing import Placement, Sizes
from ..modules.source import FileSource, Source
from ..protocol.options import LoadOptions
from ..protocol.stage import Stage
from ..runners.base import RunnerDiedError
from ..scheduling.scheduler import SchedulerConfig
from ..system import hardware
from .gathering import gather
from .links import Links
from .runner import PipelineRunner
from .wire import Message

LOAD_PATIENCE_SECONDS = 60  # an import can hold a worker's GIL, and so its signs of life, for a while


class StageError(LoadError, EngineError):
    """A stage could not start."""


def place(
    source: Source, options: LoadOptions, probe_tokens: list[int], check_cancelled: Callable[[], None]
) -> Placement:
    size = options.pipeline_parallel_size
    if not isinstance(source, FileSource):
        raise LoadError("pipeline_parallel_size needs a Hub name or a folder, since each stage loads its own layers.")
    Stage(0, size).layers(getattr(source.config.get_text_config(decoder=True), "num_hidden_layers", size), 0)
    devices = _local_devices(options)
    sent = dataclasses.replace(options, tokenizer=None, revision=source.files.commit, gguf_file=source.files.chosen)
    if options.gpu_memory_utilization and (sharing := devices.count("cpu")):
        sent = dataclasses.replace(sent, gpu_memory_utilization=options.gpu_memory_utilization / sharing)
    order = {
        "kind": "load",
        "model": os.path.abspath(source.files.folder) if source.files.is_folder else source.files.source,
        "options": vars(sent),
        "fingerprint": describe_copy(source, options, check_cancelled),
        "probe_tokens": probe_tokens,
    }
    try:
        links = gather(options, devices, check_cancelled)
        try:
            return _join_up(links, order, options, check_cancelled)
        except BaseException:
            links.close()
            raise
    except RunnerDiedError as error:
        raise StageError(f"The pipeline did not start: {error}.") from None


def _local_devices(options: LoadOptions) -> list[str]:
    count = options.local_stages if options.pipeline_address else options.pipeline_parallel_size
    if options.device.startswith("mps"):
        raise LoadError("pipeline_parallel_size works on CPUs and CUDA GPUs, and device is 'mps'.")
    if options.device == "cpu" or (
        options.device == "auto" and (options.needs_kernels or not torch.cuda.is_available())
    ):
        return ["cpu"] * count
    first = int(options.device.partition(":")[2] or 0)
    if count and first + count > (found := torch.cuda.device_count()):
        raise LoadError(
            f"pipeline_parallel_size needs {count} GPUs here from cuda:{first} on, and torch finds {found}. "
            "Lower it, or pass device='cpu'."
        )
    return [f"cuda:{first + number}" for number in range(count)]


def _join_up(links: Links, order: Message, options: LoadOptions, check_cancelled: Callable[[], None]) -> Placement:
    def ask(make: Callable[[int], Message]) -> list[Message]:
        for number, link in enumerate(links.links):
            link.send(make(number))
        return links.replies(LOAD_PATIENCE_SECONDS, check_cancelled)

    num_local = sum(link.local is not None for link in links.links)
    threads = [max(1, hardware.default_threads() // num_local) if link.local else None for link in links.links]
    stages = ask(lambda number: order | {"stage": Stage(number, len(threads)), "threads": threads[number]})
    for link, (before, stage) in zip(links.links[1:], itertools.pairwise(stages), strict=True):
        if (before["runner"], before["gives"]) != (stage["runner"], stage["takes"]):
            raise RunnerDiedError(
                f"{link.name} takes {stage['takes']} on the {stage['runner']} runner, and the stage before it gives "
                f"{before['gives']} on {before['runner']}. Pass runner= and dtype="
            )
    for text in dict.fromkeys(text for stage in stages for text in stage["warnings"]):
        warnings.warn(text, RuntimeWarning, stacklevel=1)
    on_gpus = all(stage["device"].startswith("cuda") for stage in stages)
    next_addresses = [*(stage["address"] for stage in stages[1:]), None]
    ask(lambda number: {"kind": "connect", "next_address": next_addresses[number], "nccl": on_gpus})

    sizes = min((Sizes(**stage["sizes"]) for stage in stages), key=lambda sizes: sizes.context_length)
    runner = PipelineRunner(links, stages, options.stage_timeout)
    limits = _common_limits([stage["limits"] for stage in stages])
    return Placement(runner, limits, sizes, stages[-1]["vocab_size"], stages[0]["reason"])


def _common_limits(stages: list[Message]) -> SchedulerConfig:
    """A block's or a slot's number means the same at every stage, so the fewest count, among stages that have any."""
    limits: dict[str, Any] = {name: min(stage[name] for stage in stages) for name in stages[0]}
    for name in ("window", "num_window_blocks", "num_slots"):
        limits[name] = min((stage[name] for stage in stages if stage[name]), default=0)
    return SchedulerConfig(**limits)
