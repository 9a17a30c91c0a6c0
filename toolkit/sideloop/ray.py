"""`handle.batch` over a Ray Dataset, with one handle in each of Ray Data's actors."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sideloop_engine.errors import EngineError, LoadError
from sideloop_engine.params import KEYWORD_ADVICE
from sideloop_engine.protocol.checks import check, check_keywords
from sideloop_engine.protocol.options import LOAD_OPTIONS, parse_options

from ._calls.requests import check_labels
from ._calls.settings import PromptSettings, Settings, check_settings
from ._calls.starting import starter_of
from ._handle import Handle
from ._loading import DEFAULT_MODEL, load
from ._tables.job import TableJob

try:
    import ray.data
except ImportError as error:
    raise ImportError("sideloop.ray needs Ray Data: pip install 'sideloop[ray]', on Python 3.11 or later.") from error

__all__ = ["map_dataset"]

_PLACEMENT_KEYWORDS = ("memory", "resources", "accelerator_type", "label_selector", "runtime_env")
_PATH_KEYWORDS = ("tokenizer", "lora")
_WITHOUT_COLUMN = ("n", "logprobs", "prompt_logprobs", "hidden_states")
_ADVICE = KEYWORD_ADVICE | {
    **dict.fromkeys(_WITHOUT_COLUMN, "A dataset gets no column for what that asks for. Drop it."),
    "checkpoint": "Ray does a lost batch again by itself, and replicas share no file. Drop it.",
    "progress": "Ray Data shows the progress.",
    "concurrency": "Use 'replicas'.",
    "compute": "Use 'replicas'.",
}
_CPU_SEQUENCES, _GPU_SEQUENCES = 64, 256  # the runners' own max_num_seqs, which is known only after a load
_ENGINE_STOPPED = "The engine of a sideloop replica stopped"  # Ray knows an error that it may retry by its text
_ENGINE_RETRIES = 3


def map_dataset(
    dataset: ray.data.Dataset,
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    template: str | Sequence[Mapping[str, Any]],
    labels: Iterable[str] | None = None,
    replicas: int = 1,
    num_cpus: int | None = None,
    num_gpus: float | None = None,
    batch_size: int | None = None,
    preserve_order: bool = True,
    **keywords: Any,
) -> ray.data.Dataset:
    """The dataset with the columns that `handle.batch(table, template=...).to_frame()` adds.

    Each of the `replicas` reserves `num_cpus` (default 1) and `num_gpus`, and loads the model for itself. Other
    keywords are `load`'s options, a request's settings, or Ray's `memory`, `resources`, `accelerator_type`,
    `label_selector` and `runtime_env`.
    """
    if not isinstance(dataset, ray.data.Dataset):
        check.refuse("dataset", type(dataset), "a Ray Dataset, such as ray.data.from_pandas(frame)")
    if not isinstance(model, str | os.PathLike):
        raise LoadError(f"Each replica loads the model, so it must be a name or a path, not a {type(model).__name__}.")
    replicas = check.integer("replicas", replicas, low=1)
    batch_size = None if batch_size is None else check.integer("batch_size", batch_size, low=1)
    placement, options, settings = _sort_keywords(keywords)
    placement |= _match_resources(options, num_cpus, num_gpus)

    labels = None if labels is None else check_labels(labels)
    checked = check_settings(None, settings, Settings if labels is None else PromptSettings)
    if names := dataset.columns(fetch_if_missing=False):  # otherwise the first batch checks the template
        TableJob([dict.fromkeys(names)], template, checked, classifies=labels is not None, chats=False)

    dataset = _with_own_context(dataset, check.flag("preserve_order", preserve_order))
    max_num_seqs = options.get("max_num_seqs") or (_GPU_SEQUENCES if placement["num_gpus"] else _CPU_SEQUENCES)
    batch_size, batches_at_once = _batching(dataset, replicas, max_num_seqs, batch_size)
    dataset = dataset.repartition(target_num_rows_per_block=batch_size)  # a block goes to one replica
    # Replicas that hold every CPU would wait for ever on the steps before and after them, so then they run alone.
    runs_alone = _leaves_no_cpu(replicas * placement["num_cpus"])
    labelled = (dataset.materialize() if runs_alone else dataset).map_batches(
        SideloopReplica,
        fn_constructor_args=(_absolute(model), options, settings | {"template": template, "labels": labels}),
        batch_size=batch_size,
        batch_format="pyarrow",
        udf_modifying_row_count=False,
        compute=ray.data.ActorPoolStrategy(
            size=replicas,
            max_concurrent_calls_per_actor=batches_at_once,
            max_tasks_in_flight_per_actor=batches_at_once,
            enable_true_multi_threading=True,
        ),
        **placement,
    )
    return labelled.materialize() if runs_alone else labelled


class SideloopReplica:
    """Lives in an actor, where several of Ray's threads call it at once. Ray shows its name in the progress."""

    def __init__(self, model: str, options: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        self._model, self._options, self._settings = model, options, settings
        self._loading = threading.Lock()
        try:
            self._handle = load(model, **options)
        except LoadError as error:  # Ray restarts no actor that fails here, and quotes the whole traceback
            raise LoadError(str(error)) from None

    def __call__(self, table: Any) -> Any:
        handle = self._open_handle()
        try:
            return handle.batch(table, progress=False, **self._settings).to_frame()
        finally:
            _raise_if_stopped(handle)

    def _open_handle(self) -> Handle:
        with self._loading:
            if self._handle.closed:
                self._handle.close()  # frees a dead engine's memory
                self._handle = load(self._model, **self._options)
            return self._handle


def _raise_if_stopped(handle: Handle) -> None:
    """That is no fault of the rows, so it must fail the task and not fill their `error`."""
    try:
        starter_of(handle).check_open()
    except Exception as error:
        raise EngineError(f"{_ENGINE_STOPPED}: {error}") from error


def _sort_keywords(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Those for Ray, for `load` and for the requests."""
    known = {*_PLACEMENT_KEYWORDS, *LOAD_OPTIONS, *Settings.__annotations__}.difference(_WITHOUT_COLUMN)
    check_keywords(keywords, known, _ADVICE)
    settings = {k: _absolute(v) if k in _PATH_KEYWORDS else v for k, v in keywords.items() if v is not None}
    placement = {name: settings.pop(name) for name in _PLACEMENT_KEYWORDS if name in settings}
    options = {name: settings.pop(name) for name in LOAD_OPTIONS if name in settings}
    return placement, options, settings


def _absolute(value: Any) -> Any:
    """An actor has another working directory."""
    return os.path.abspath(value) if isinstance(value, str | os.PathLike) and os.path.exists(value) else value


def _match_resources(options: dict[str, Any], num_cpus: int | None, num_gpus: float | None) -> dict[str, Any]:
    """What a replica reserves. Ray enforces none of it, so `options` are filled in to keep within it."""
    given = parse_options(options)
    if given.pipeline_address:
        raise LoadError("Replicas cannot share one pipeline_address. Drop it, and each starts its stages on its node.")
    stages = given.pipeline_parallel_size
    num_cpus = check.integer("num_cpus", (given.num_threads or 1) * stages if num_cpus is None else num_cpus, low=1)
    options.setdefault("num_threads", max(1, num_cpus // stages))

    if num_gpus is None:
        num_gpus = stages if given.device.startswith("cuda") else 0
    num_gpus = check.number("num_gpus", num_gpus, lambda count: count >= 0, "of at least 0")
    if given.device == "auto":
        options["device"] = "cuda" if num_gpus else "cpu"
    if 0 < num_gpus < 1 and given.kv_cache_memory_bytes is None:
        options.setdefault("gpu_memory_utilization", 0.95 * num_gpus)  # the driver keeps some for itself
    return {"num_cpus": num_cpus, "num_gpus": num_gpus}


def _leaves_no_cpu(num_cpus: int) -> bool:
    """A cluster with none at all has yet to scale up."""
    return bool(ray.is_initialized() and 0 < ray.cluster_resources().get("CPU", 0) < num_cpus + 1)


def _with_own_context(dataset: ray.data.Dataset, preserve_order: bool) -> ray.data.Dataset:
    """A dataset shares its context with those made from it, and the user's must stay as it is."""
    dataset = ray.data.Dataset.copy(dataset, _deep_copy=True)
    context = dataset.context
    context.execution_options.preserve_order |= preserve_order
    if context.retried_map_errors is not True:
        context.retried_map_errors = [*(context.retried_map_errors or ()), _ENGINE_STOPPED]
    context.max_map_retries = context.max_map_retries or _ENGINE_RETRIES
    return dataset


def _batching(dataset: ray.data.Dataset, replicas: int, max_num_seqs: int, batch_size: int | None) -> tuple[int, int]:
    """The rows in a batch, and the batches that a replica holds at once.

    A batch lasts as long as its longest reply, so a replica holds twice the rows that its engine runs. If the rows can
    be counted for free, it holds no more than its share, or the first replica to load would take a small dataset whole.
    """
    rows_at_once = 2 * max_num_seqs
    if isinstance(dataset, ray.data.dataset.MaterializedDataset):
        rows_at_once = min(rows_at_once, max(1, math.ceil(dataset.count() / replicas)))
    batch_size = batch_size or math.ceil(rows_at_once / 8)
    return batch_size, max(min(2, rows_at_once), math.ceil(rows_at_once / batch_size))
