"""Freeing a model that only IPython's history still holds, without losing anything of the user's.

Two things are given up. One is an output that is just a way to reach the model: its handle, a method of that, or a
conversation with no turns. The other is our own frames at the end of the last traceback. Any other output or frame
stays, and so does a model that it holds. Nothing is closed, so a handle that anything else holds goes on working.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from traceback import walk_tb
from types import FrameType, MethodType
from typing import Any

from ._bridge.history import is_output, last_result, output_slots, replace_output
from ._bridge.threads import current_shell, on_main_thread
from ._calls.conversation import Conversation
from ._handle import Handle

_OUR_PACKAGES = ("sideloop", "sideloop_engine")

_watched: weakref.WeakSet[Handle] = weakref.WeakSet()
_last_collected: object = None  # the handles and the error at the time of the last collection
_MOST_KEPT = 8
_kept: deque[tuple[int, Callable[[], None]]] = deque()  # the id of a handle, and its `let_go`


def watch(handle: Handle) -> None:
    """From now on, check after each cell whether only the history holds it."""
    if (shell := current_shell()) is not None:
        _watched.add(handle)
        if _after_cell not in shell.events.callbacks["post_run_cell"]:
            shell.events.register("post_run_cell", _after_cell)


def keep_until_replaced(handle: Handle, let_go: Callable[[], None]) -> None:
    """Call `let_go` once no variable names the handle, or several later calls have been made. It must not hold it."""
    _kept.append((id(handle), let_go))
    if len(_kept) > _MOST_KEPT:
        _kept.popleft()[1]()


def _let_go_of_kept(handle_ids: set[int]) -> bool:
    """True if anything was kept for one of the handles."""
    due = [entry for entry in _kept if entry[0] in handle_ids]
    for entry in due:
        _kept.remove(entry)
        entry[1]()
    return bool(due)


def _after_cell(result: Any) -> None:
    if result is not None:  # the next cell may still want `_` or `%debug`
        release(spared=(result.result, result.error_in_exec))


def release(spared: Iterable[object] = ()) -> None:
    """Free each model that only the history holds. The outputs and errors in `spared` stay as they are."""
    global _last_collected
    shell = current_shell()
    if shell is None or not on_main_thread() or not (unnamed := _without_a_variable(shell)):
        return
    spared_ids = set(map(id, spared))
    was_shortened = _shorten_tracebacks(shell, unnamed, spared_ids)
    was_let_go = _let_go_of_kept(unnamed)
    # Garbage looks like a holder, and old frames are garbage. Collecting is slow, so it waits for a change.
    state = (unnamed, id(getattr(sys, "last_value", None)))
    if was_shortened or was_let_go or state != _last_collected:
        _last_collected = state
        gc.collect()
    if _drop_outputs(shell, unnamed, spared_ids):
        gc.collect()


def _without_a_variable(shell: Any) -> set[int]:
    """The ids of the open handles that no variable names. Usually there are none."""
    open_handles = {id(handle) for handle in list(_watched) if not handle.closed}
    variables = shell.user_ns.copy().items()
    return open_handles - {id(value) for name, value in variables if not is_output(shell, name)}


def _handle_id(value: Any) -> int | None:
    """The id of the handle that a value stands for, if it holds nothing else that would be missed."""
    if type(value) is MethodType:
        value = value.__self__
    if type(value) is Conversation and is_unused(value):
        value = value.handle
    return id(value) if type(value) is Handle else None


def is_unused(conversation: Conversation) -> bool:
    """Whether it has no turn, finished or running."""
    # In this order, since reading `messages` is what moves a finished turn into them.
    is_idle = conversation._turn is None  # noqa: SLF001
    return is_idle and all(message.get("role") == "system" for message in conversation.messages)


def _drop_outputs(shell: Any, handle_ids: set[int], spared_ids: set[int]) -> bool:
    """Drop the outputs that stand for a handle, if that frees it. True if any were dropped."""
    outputs = [space[key] for space, key in output_slots(shell) if _handle_id(space[key]) in handle_ids]
    known_references = Counter(map(id, outputs))
    objects = {id(output): output for output in outputs}
    del outputs
    _add_what_they_wrap(objects, known_references)
    # As in Python's own collector, an object has another holder if its count exceeds the references that are known.
    objects[0] = object()  # nothing holds this, so its count is what the counting itself adds
    counts = {number: sys.getrefcount(objects[number]) for number in objects}
    held = {
        _handle_id(objects[number])
        for number in objects
        if number in spared_ids or counts[number] - counts[0] > known_references[number]
    }
    needless = [value for value in objects.values() if _handle_id(value) in handle_ids - held]
    for value in needless:
        replace_output(shell, value, None)
    return bool(needless)


def _add_what_they_wrap(objects: dict[int, Any], known_references: Counter[int]) -> None:
    """Add each method's object and each conversation's handle, and count that reference."""
    pending = [value for value in objects.values() if type(value) is not Handle]
    while pending:
        wrapper = pending.pop()
        inner = wrapper.__self__ if type(wrapper) is MethodType else wrapper.handle
        known_references[id(inner)] += 1
        if id(inner) not in objects and type(inner) is not Handle:
            pending.append(inner)
        objects[id(inner)] = inner


def _shorten_tracebacks(shell: Any, handle_ids: set[int], spared_ids: set[int]) -> bool:
    """Take our own frames out of the last error's traceback, if they hold one of the handles. True if so."""
    was_shortened = False
    for last_error in (getattr(sys, "last_value", None), last_result(shell).get("error_in_exec")):
        errors = [] if id(last_error) in spared_ids else list(_with_causes(last_error))
        our_frames = [frame for error in errors for frame, _ in walk_tb(error.__traceback__) if _is_ours(frame)]
        if any(_handle_id(value) in handle_ids for frame in our_frames for value in frame.f_locals.values()):
            for error in errors:
                was_shortened |= _end_before_our_frames(error, shell)
    return was_shortened


def _with_causes(last_error: BaseException | None) -> Iterator[BaseException]:
    pending = [last_error]
    seen = set()
    while pending:
        if (error := pending.pop()) is not None and id(error) not in seen:
            seen.add(id(error))
            pending += [error.__cause__, error.__context__]
            yield error


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _OUR_PACKAGES


def _end_before_our_frames(error: BaseException, shell: Any) -> bool:
    """False if the traceback has none of ours, or goes on to a function of the notebook's, such as a tool."""
    previous, entry = None, error.__traceback__
    while entry is not None and not _is_ours(entry.tb_frame):
        previous, entry = entry, entry.tb_next
    if entry is None or any(frame.f_globals is shell.user_global_ns for frame, _ in walk_tb(entry)):
        return False
    if previous is None:
        error.__traceback__ = None
    else:
        previous.tb_next = None
    return True
