"""Many prompts, fed to the engine a few at a time."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sized
from concurrent.futures import CancelledError
from functools import partial
from typing import TYPE_CHECKING, Any

from sideloop_engine.errors import EngineError, InvalidRequestError, OverloadedError
from sideloop_engine.params import SamplingParams
from sideloop_engine.protocol.checks import check
from sideloop_engine.serving.mailbox import Mailbox
from sideloop_engine.system.latch import Latch, Listeners

from .._bridge.call_site import current_call_site
from .._bridge.dispatcher import Dispatcher
from .._bridge.stream import Updates
from .._bridge.threads import start_for_caller
from .._bridge.waiting import Condition, wait, wait_async
from .._views.batch_scene import BatchDisplay, BatchProgress, BatchScene
from .._views.showing import in_kernel, widget
from .rows import Outcome, RowMaker, error_of, without_tokens
from .saved_rows import Claim, SavedRows
from .starting import Starter

if TYPE_CHECKING:
    from .._tables.job import TableJob

Row = tuple[Any, Any]  # a prompt and its SamplingParams

# Notebooks' batches that have a checkpoint: the file, the place of the call, and which run of its cell that was.
_started_by_cells: weakref.WeakKeyDictionary[Batch, tuple[object, object, int]] = weakref.WeakKeyDictionary()


def _rows(prompts: Any, params: Any) -> Iterator[Row]:
    if hasattr(type(prompts), "columns"):
        raise InvalidRequestError('A table needs a template, as in template="{title}: {body}". Or pass one column.')
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        check.refuse("prompts", prompts, "an iterable of prompts, such as a list or one column of a DataFrame")
    # A copy of a list or a Series, so that editing it while the batch runs cannot shift the rows.
    items = list(prompts) if isinstance(prompts, list) or hasattr(prompts, "iloc") else prompts
    if params is None or isinstance(params, SamplingParams):
        return zip(items, itertools.repeat(params))
    if isinstance(params, str | Mapping) or not isinstance(params, Iterable):
        check.refuse("The second argument", params, "a sideloop.SamplingParams, or one for each prompt")
    if isinstance(prompts, Sized) and isinstance(params, Sized) and len(prompts) != len(params):
        raise InvalidRequestError(f"There are {len(prompts):,} prompts and {len(params):,} SamplingParams.")
    return zip(items, params, strict=True)


def progress_bar(total: int | None, shown: bool) -> Any:
    from tqdm import tqdm  # text even in a notebook, where tqdm's widget would be saved at zero

    without_monitor_thread = type("Bar", (tqdm,), {"monitor_interval": 0})
    return without_monitor_thread(total=total, unit="row", mininterval=0.2, miniters=1, disable=not shown)


def _without_frames(error: Exception) -> Exception:
    """A row's error outlives the batch, and its frames would keep the model loaded."""
    cause: BaseException | None = error
    while cause is not None and cause.__traceback__ is not None:
        cause = cause.with_traceback(None).__cause__ or cause.__context__
    return error


def _time_from_first_step(dispatcher: Dispatcher, mailbox: Mailbox, seconds: float) -> None:
    def start_clock() -> None:
        mailbox.started.listeners.discard(start_clock)
        dispatcher.time_out(mailbox, seconds, time.monotonic())

    mailbox.started.listeners.add(start_clock)
    if mailbox.started.is_set():
        start_clock()


class Batch:
    """A running batch, made by `handle.batch`. It runs on if dropped.

    One thread feeds rows and another collects them, so a source that blocks delays no result.
    Any thread may call any method.
    """

    def __init__(
        self,
        starter: Starter,
        prompts: Any,
        params: Any,
        checkpoint: str | os.PathLike[str] | None,
        progress: bool,
        maker: RowMaker,
        template: Any = None,
    ) -> None:
        self._job = None if template is None else maker.table_job(starter, prompts, template, params)
        prompts = prompts if self._job is None else self._job
        rows, model = _rows(prompts, params), starter.model()
        self._maker = maker
        self._length = len(prompts) if isinstance(prompts, Sized) else None
        self._index = prompts.index if hasattr(prompts, "iloc") else None
        if self._job is not None:
            self._index = self._job.table.index
        self._window = model.scheduling.max_num_seqs
        self._process_id = os.getpid()

        self._completed: list[tuple[int, Outcome]] = []
        self._errors: dict[int, Exception] = {}
        self._running: dict[Mailbox, tuple[int, Claim | None, Mapping[str, Any]]] = {}
        self._display = BatchDisplay()
        self._num_read = 0
        self._fed = False
        self._failure: Exception | None = None
        self._cancelled: Latch[bool] = Latch()
        self._done: Latch[bool] = Latch()
        self._changed, self._row_recorded = Listeners(), Listeners()  # for our two threads, and for readers
        progress = check.flag("progress", progress)
        self._checkpoint = None if checkpoint is None else SavedRows(checkpoint, starter, maker)
        try:
            self._replace_earlier_run()
            self._bar = progress_bar(self._length, progress and not in_kernel())
            for job in (partial(self._feed, starter, rows), self._collect):
                start_for_caller("batch", job)
        except BaseException:  # an interrupt must not leave the checkpoint locked
            self.cancel()
            if self._checkpoint is not None:
                self._checkpoint.close()
            raise
        starter.activity.add_batch(self, self._progress, self._done)
        if progress:
            self._display.show_progress(self._scene(shows_rows=False))

    @property
    def done(self) -> bool:
        return self._done.is_set()

    @property
    def errors(self) -> dict[int, Exception]:
        """The failures so far, by position. JSON that was cut short, or that its class refuses, is one too."""
        return dict(sorted(self._errors.copy().items()))

    def cancel(self) -> None:
        """Stop the running rows and start no more. What has finished is kept."""
        self._cancelled.set(True)
        for mailbox in self._running.copy():
            mailbox.cancel()
        self._changed.notify()

    def results(self, return_exceptions: bool = False) -> list[Any]:
        """Wait for the end, and return the outputs in input order, with None for the rows that a cancel cut off.

        A failed row's error is raised, or with `return_exceptions` stands in its place.
        """
        self._wait(self._done.is_set)
        if not return_exceptions:
            self._raise_if_broken()
            if failed := {i: outcome for i, outcome in self._completed[:] if isinstance(outcome, Exception)}:
                raise failed[min(failed)].with_traceback(None)
        outcomes, count = dict(self._completed[:]), self._num_read + (self._failure is not None)
        return [outcomes.get(position, self._failure) for position in range(self._length or count)]

    def as_completed(self) -> Updates[tuple[int, Outcome]]:
        """Each `(position, output or error)` as it ends, from the first, for `for` or `async for`."""
        taken = 0

        def ready() -> bool:
            return self.done or len(self._completed) > taken

        def take() -> int | None:
            nonlocal taken
            self._wait(ready)
            if len(self._completed) == taken:
                self._raise_if_broken()
                return None
            return (taken := taken + 1) - 1

        async def atake() -> int | None:
            with self._cancelling_on_interrupt() as sources:
                await wait_async(ready, sources)
            return take()

        return Updates(take, atake, self._completed.__getitem__)

    def to_pandas(self) -> Any:
        """Wait for the end, and return a DataFrame on the input's index."""
        import pandas

        outcomes = self.results(return_exceptions=True)
        return pandas.DataFrame(self._maker.table(outcomes, self._errors), index=self._index)

    @property
    def columns(self) -> list[str]:
        """The names of the columns that `to_frame` adds. The last one holds the errors."""
        return list(self._table_job().columns)

    def to_frame(self, wait: bool = True) -> Any:
        """The input table with the replies' columns. Without `wait`, it has only the rows that have ended."""
        job = self._table_job()
        if check.flag("wait", wait):
            self._wait(self._done.is_set)
        ended = dict(self._completed[:])
        positions = range(len(job)) if wait else sorted(ended)
        cut_off = self._failure or CancelledError("The batch was stopped before this row was done.")
        outcomes = [ended.get(position, cut_off) for position in positions]
        errors = [self._errors.get(position) if position in ended else cut_off for position in positions]
        return job.frame(outcomes, errors, None if len(positions) == len(job) else list(positions))

    def _table_job(self) -> TableJob:
        if self._job is None:
            raise InvalidRequestError("This batch is of prompts, and not of a table with a template=. Use to_pandas().")
        return self._job

    def __repr__(self) -> str:
        state = "cancelled" if self._cancelled.is_set() else "done" if self.done else "running"
        total = "" if self._length is None else f" of {self._length:,}"
        return f"<sideloop.Batch: {state}, {len(self._completed):,}{total} rows ended, {len(self.errors):,} failed>"

    def _replace_earlier_run(self) -> None:
        """Whoever runs a cell again wants its batch as the cell now has it, and not the earlier one as well."""
        if self._checkpoint is None or (site := current_call_site()) is None or not site.is_direct:
            return
        for batch, (path, place, run) in list(_started_by_cells.items()):
            if (path, place) == (self._checkpoint.path, site.place) and run != site.run and not batch.done:
                batch.cancel()
        _started_by_cells[self] = self._checkpoint.path, site.place, site.run

    def _ipython_display_(self) -> None:
        self._display.show_all(self._scene(shows_rows=True))

    def _display_(self) -> Any:
        return widget(self._scene(shows_rows=True))

    def _scene(self, *, shows_rows: bool) -> BatchScene:
        return BatchScene(self._progress, self.cancel, self._done.listeners, shows_rows=shows_rows)

    def _progress(self) -> BatchProgress:
        return BatchProgress(
            self.done,
            self._cancelled.is_set(),
            self._length,
            self._completed,
            self._errors,
            self._failure,
            self._display,
        )

    @contextlib.contextmanager
    def _cancelling_on_interrupt(self) -> Iterator[list[Listeners]]:
        if self._process_id != os.getpid() and not self.done:
            raise EngineError("This batch belongs to the process that this one was forked from.")
        try:
            yield [self._row_recorded, self._done.listeners]
        except BaseException:
            self.cancel()
            raise

    def _wait(self, ready: Condition) -> None:
        with self._cancelling_on_interrupt() as sources:
            wait(ready, sources)

    def _raise_if_broken(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _feed(self, starter: Starter, rows: Iterator[Row]) -> None:
        cancelled = self._cancelled.is_set
        try:
            while wait(lambda: cancelled() or len(self._running) < self._window, [self._changed]) and not cancelled():
                starter.check_open()  # a closed handle ends the batch, which may be endless
                if (row := next(rows, None)) is None or cancelled():
                    break
                self._display.note_prompt(self._num_read, row[0])
                self._num_read += 1
                self._start_row(starter, self._num_read - 1, *row)
        except Exception as error:  # the rows that did start still finish
            self._failure = error
        finally:
            self._fed = True
            self._changed.notify()

    def _collect(self) -> None:
        def ended() -> list[Mailbox]:
            return [mailbox for mailbox in self._running.copy() if mailbox.ending.is_set()]

        def over() -> bool:
            return (self._fed or self._cancelled.is_set()) and not self._running

        try:
            while not over():
                wait(lambda: over() or bool(ended()), [self._changed])
                finished = ended()
                ended_by = time.monotonic()
                for mailbox in finished:
                    self._finish_row(mailbox, ended_by)
                self._changed.notify()
        finally:
            if self._checkpoint is not None:
                self._checkpoint.close()
            with contextlib.suppress(Exception):
                self._bar.close()
            self._done.set(True)

    def _start_row(self, starter: Starter, position: int, prompt: Any, params: Any) -> None:
        claim = None
        if self._job is not None and isinstance(prompt, Exception):
            self._record(position, prompt)
            return
        try:
            prompt, settings = self._maker.with_pictures(starter, prompt), self._maker.settings(params)
            if self._checkpoint is not None:
                settings = self._maker.with_adapter(starter, settings)
                if (claim := self._checkpoint.claim(starter, position, prompt, settings, self._cancelled)) is None:
                    return
                make_request = partial(self._maker.request, prompt, starter.model(), "", settings)
                for saved in self._checkpoint.find(claim, make_request):
                    outcome = self._maker.outcome(saved, settings)
                    if self._job is None or error_of(outcome, self._job) is None:  # or its columns would stay empty
                        self._release(claim)
                        self._record(position, outcome)
                        return
            timeout = settings.pop("timeout", None)
            if mailbox := self._submit(starter, prompt, settings):
                if timeout is not None:
                    _time_from_first_step(starter.dispatcher(), mailbox, timeout)
                mailbox.ending.listeners.add(self._changed.notify)
                self._running[mailbox] = position, claim, settings
                if self._cancelled.is_set():
                    mailbox.cancel()
                if mailbox.ending.is_set():  # before the collector knew of it
                    self._changed.notify()
        except Exception as error:
            self._release(claim)
            self._record(position, _without_frames(error))

    def _release(self, claim: Claim | None) -> None:
        if self._checkpoint and claim:
            self._checkpoint.release(claim)

    def _submit(self, starter: Starter, prompt: Any, settings: Mapping[str, Any]) -> Mailbox | None:
        while True:
            with contextlib.suppress(OverloadedError):  # a full queue is no fault of this row's
                return self._maker.start(starter, prompt, settings)
            if wait(self._cancelled.is_set, [self._cancelled.listeners], timeout=0.05):
                return None

    def _finish_row(self, mailbox: Mailbox, ended_by: float) -> None:
        position, claim, settings = self._running.pop(mailbox)
        if error := mailbox.error():
            self._record(position, error)
        elif (ending := mailbox.ending.value) and not ending.cancelled:
            output = mailbox.output()
            self._display.note_computed()
            if self._checkpoint and claim:
                self._checkpoint.save(claim, mailbox.request, output, ended_by)
            self._record(position, self._maker.outcome(output, settings))
        self._release(claim)

    def _record(self, position: int, outcome: Outcome) -> None:
        if (error := error_of(outcome, self._job)) is not None:
            self._errors[position] = error
        if self._job is not None:
            outcome = without_tokens(outcome, self._maker.settings(None).get("max_tokens"))
        self._completed.append((position, outcome))
        self._row_recorded.notify()
        with contextlib.suppress(Exception):  # a display error must not stop the batch
            self._bar.update()
