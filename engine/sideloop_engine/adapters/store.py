"""The adapters that a handle holds."""

from __future__ import annotations

import hashlib
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path

from ..checkpoints.files import ModelFiles
from ..checkpoints.tensors import Readable
from ..errors import LoadError, OverloadedError
from ..protocol.adapter import Adaptable, Adapter, Factors
from ..protocol.checks import brief


def make_adapter(
    runner: Adaptable, factors: Factors, known: Callable[[bytes], Adapter | None] = lambda _: None
) -> Adapter:
    digest = hashlib.sha256()
    for module, pair in sorted(factors.items()):
        digest.update(module.encode())
        for matrix in pair:
            digest.update(matrix.contiguous().numpy().data)
    own = {module: pair for module, pair in factors.items() if module in runner.adaptable}
    left_out = min(factors.keys() - own.keys(), default=None)
    return known(digest.digest()) or Adapter(digest.digest(), runner.pack_adapter(own), left_out)


def _stamp(source: str | os.PathLike[str]) -> Hashable:
    """Changes when a folder's adapter is saved again. A Hub name is its own stamp."""
    folder = Path(os.path.expanduser(source))
    if not os.path.isdir(folder):
        return os.fspath(source)
    paths = sorted(folder.glob("adapter_*")) or sorted(folder.glob("*/adapter_*"))
    stats = [path.stat() for path in paths if path.is_file()]
    return folder.resolve(), tuple((stat.st_ctime_ns, stat.st_mtime_ns, stat.st_size) for stat in stats)


class AdapterStore:
    """Any thread may call any method. `load` takes a lock, so it belongs on a thread of its own.

    An adapter stays in memory while it has a name or a request uses it, and after that until its place is needed.
    """

    def __init__(
        self, current: Callable[[], Adaptable], limit: int, has_embeddings: Callable[[Readable], bool]
    ) -> None:
        self.named: dict[str, Adapter] = {}
        self._runner, self._limit, self._has_embeddings = current, limit, has_embeddings
        self._recent: dict[Hashable, Adapter] = {}  # by stamp, least recently used first
        self._in_memory: weakref.WeakValueDictionary[bytes, Adapter] = weakref.WeakValueDictionary()
        self._locks: dict[int, threading.Lock] = {}  # by process id

    def find(self, source: str | os.PathLike[str]) -> Adapter | None:
        """The adapter in a folder or on the Hub, if it is in memory and its files have not changed."""
        stamp = _stamp(source)
        if adapter := self._recent.pop(stamp, None):
            self._recent[stamp] = adapter
        return adapter

    def load(self, source: object, name: str | None, check_cancelled: Callable[[], None]) -> Adapter:
        from torch import nn

        from . import extraction

        shapes = self._shapes()
        if not isinstance(source, str | os.PathLike | nn.Module):
            raise LoadError(f"An adapter is a PEFT folder, a Hub name or a PEFT model, not {brief(source)}.")
        # Before the lock, so that a stalled network holds up nobody else.
        files = None if isinstance(source, nn.Module) else ModelFiles(source, None, False, check_cancelled)
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if isinstance(source, nn.Module):
                stamp, factors = None, extraction.read_live(source, shapes)
            elif name is None and (found := self.find(source)):
                return found
            else:
                assert files is not None
                stamp, factors = _stamp(source), extraction.read_files(files, shapes, self._has_embeddings)
            adapter = make_adapter(self._runner(), factors, self._in_memory.get)
            if adapter.identity not in self._in_memory:
                self._make_room(replacing=name in self.named)
            self._in_memory[adapter.identity] = adapter
            if name is None:
                self._recent[stamp] = adapter
            else:
                self.named[name] = adapter
            return adapter

    def read(self, files: ModelFiles) -> Adapter:
        """An adapter that does not count towards the limit."""
        from . import extraction  # imports torch

        return make_adapter(self._runner(), extraction.read_files(files, self._shapes(), self._has_embeddings))

    def _shapes(self) -> Mapping[str, tuple[int, int]]:
        if not (shapes := self._runner().adaptable):
            raise LoadError(
                f"The {self._runner().name} runner lacks LoRA for this model. Load the PeftModel itself instead."
            )
        return shapes

    def _make_room(self, *, replacing: bool) -> None:
        for stamp in list(self._recent):
            if len(self._in_memory) - replacing < self._limit:
                return
            self._recent.pop(stamp, None)
        if len(self._in_memory) - replacing >= self._limit:
            if len(set(self.named.values())) - replacing >= self._limit:
                raise LoadError(f"{self._limit} adapters are loaded by name. Call unload_lora, or raise max_loras.")
            raise OverloadedError(
                f"{self._limit} adapters are named or in use. Wait for requests to end, or raise max_loras."
            )
