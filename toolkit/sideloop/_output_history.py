"""Making IPython forget the outputs and the traceback that are all that keeps a model loaded.

Nothing is closed here. IPython's references are only dropped, so a handle that anything else holds goes on working.
"""

from __future__ import annotations

import builtins
import gc
import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping
from types import CodeType, ModuleType
from typing import Any

from ._bridge.history import Slot, clear, is_output, last_result, output_slots, present
from ._bridge.threads import current_shell, on_main_thread

_MAX_OBJECTS = 5000  # for each output. What lies beyond counts as the user's, so the limit can only keep a model

Graph = dict[int, list[int]]  # what each object refers to, by id

# Each model's owner, which keeps its engine running, and its handle.
_watched: weakref.WeakKeyDictionary[object, weakref.ref[Any]] = weakref.WeakKeyDictionary()
_plain_outputs: dict[int, int] = {}  # the ids of outputs that lead to no model, by number: each is searched once
_last_collected: object = None


def watch(handle: object, owner: object) -> None:
    """From now on, check after each cell whether only the history holds `owner`."""
    if (shell := current_shell()) is not None:
        _watched[owner] = weakref.ref(handle)
        if _after_cell not in shell.events.callbacks["post_run_cell"]:
            shell.events.register("post_run_cell", _after_cell)


def _after_cell(result: Any) -> None:
    if result is not None:  # the next cell may still want `_` or `%debug`
        release(spared=(result.result, result.error_in_exec))


def release(spared: Iterable[object] = ()) -> None:
    global _last_collected
    shell = current_shell()
    if shell is None or not on_main_thread() or not (suspects := _without_a_variable(shell)):
        return
    # Garbage looks like a holder, and an old traceback is garbage. Collecting is slow, so it takes a change.
    if _last_collected != (state := (suspects, id(getattr(sys, "last_value", None)))):
        _last_collected = state
        gc.collect()
    outputs, traceback = output_slots(shell), _traceback_slots(shell)
    needless = _sole_holders(shell, [*outputs, *traceback], suspects, set(map(id, spared)))
    dropped = [(space, key) for space, key in outputs if id(space[key]) in needless]
    if any(id(space[key]) in needless for space, key in traceback):
        dropped += traceback
    if dropped:
        clear(dropped)
        gc.collect()


def _without_a_variable(shell: Any) -> set[int]:
    """The ids of the open models' owners that are worth a search. Usually there are none."""
    handles = {id(owner): reference() for owner, reference in list(_watched.items())}
    wanted = set(map(id, handles.values()))
    named = {
        id(value) for name, value in shell.user_ns.copy().items() if id(value) in wanted and not is_output(shell, name)
    }
    return {owner for owner, handle in handles.items() if handle is None or not (handle.closed or id(handle) in named)}


def _traceback_slots(shell: Any) -> list[Slot]:
    in_sys = [(vars(sys), name) for name in ("last_type", "last_value", "last_traceback", "last_exc")]
    return present([*in_sys, (vars(shell.InteractiveTB), "tb"), (last_result(shell), "error_in_exec")])


def _sole_holders(shell: Any, slots: list[Slot], owners: set[int], spared: set[int]) -> set[int]:
    """The ids of what leads from the slots to an owner that nothing else leads to.

    As in Python's own collector, an object has another holder if its count exceeds the references that were found.
    """
    objects, graph = _explore(shell, slots, owners)
    found = Counter(child for children in graph.values() for child in children)
    found.update(id(space[key]) for space, key in slots)
    objects[0] = object()  # nothing holds this, so its count is what counting itself adds
    counts = {number: sys.getrefcount(objects[number]) for number in objects}
    held = _reached(graph, [n for n in graph if n in spared or counts[n] - counts[0] > found[n]])
    parents: Graph = {}
    for parent, children in graph.items():
        for child in children:
            parents.setdefault(child, []).append(parent)
    return _reached(parents, (owners & graph.keys()) - held)


def _explore(shell: Any, slots: list[Slot], owners: set[int]) -> tuple[dict[int, object], Graph]:
    """The part of the heap that lies between the slots and the owners."""
    from traitlets.config import Configurable

    # These belong to the session, and lead to everything.
    session = (type, ModuleType, CodeType, Configurable)
    namespaces = [vars(builtins), shell.last_execution_result, shell.InteractiveTB, *[space for space, _ in slots]]
    ends, all_owners = set(map(id, namespaces)), set(map(id, list(_watched)))

    def is_followed(value: Any) -> bool:
        if not gc.is_tracked(value) or id(value) in ends or issubclass(type(value), session):
            return False
        if type(value) in (dict, list, tuple, set) and len(value) > _MAX_OBJECTS:
            return False
        return type(value) is not dict or "__builtins__" not in value

    numbered = shell.history_manager.output_hist
    plain = {id(value) for number, value in numbered.items() if _plain_outputs.get(number) == id(value)}
    objects: dict[int, object] = {}
    graph: Graph = {}
    for root in {id(space[key]): space[key] for space, key in slots if id(space[key]) not in plain}.values():
        queue, seen, edges = [root] * is_followed(root), {id(root)}, Graph()
        for value in queue:  # breadth first, as it grows
            children = [] if id(value) in all_owners else list(filter(is_followed, gc.get_referents(value)))
            edges[id(value)] = list(map(id, children))
            for child in children:
                if id(child) not in seen and len(seen) < _MAX_OBJECTS:
                    seen.add(id(child))
                    queue.append(child)
        if not seen & all_owners:
            plain.add(id(root))
        elif seen & owners:
            objects |= {id(value): value for value in queue}
            graph |= edges
    _plain_outputs.clear()
    _plain_outputs.update({number: id(value) for number, value in numbered.items() if id(value) in plain})
    return objects, graph


def _reached(graph: Mapping[int, list[int]], starts: Iterable[int]) -> set[int]:
    reached = set(starts)
    pending = list(reached)
    while pending:
        new = set(graph.get(pending.pop(), ())) - reached
        reached |= new
        pending += new
    return reached
