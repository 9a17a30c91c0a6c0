"""Telling, without reading them, whether a model's files are as they were."""

from __future__ import annotations

import hashlib
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path

from ...checkpoints.checkpoint import find_weights, weight_files
from ...checkpoints.files import ModelFiles
from ...errors import LoadError

_BESIDE_WEIGHTS = re.compile(r"token|vocab|merges|template|config|tekken|\.(model|jinja|py|bpe|codes|spm)$")
_COARSEST_CLOCK_SECONDS = 2  # FAT's

Stamps = dict[str, tuple[object, ...] | None]  # by path. None for a file that is yet to be downloaded


def short_digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


class FileStamps:
    """Make it before any of the model's files is read, so that an edit during the load shows."""

    def __init__(self, files: ModelFiles, tokenizer_files: ModelFiles | None = None) -> None:
        self.files = files
        self.tokenizer_files = tokenizer_files
        self.are_conclusive = True  # false if a file is so new that a further edit could leave its stamp as it is
        self.weights, self.texts = self._take()

    def note_downloads(self) -> None:
        """Stamp the weights that were yet to be downloaded."""
        now, _ = self._take()
        self.weights = {name: stamp or now.get(name) for name, stamp in self.weights.items()}

    def have_changed(self) -> bool:
        """A file that is missing or cannot be read counts as changed."""
        weights, texts = self._take()
        return not weights or None in weights.values() or (weights, texts) != (self.weights, self.texts)

    def _take(self) -> tuple[Stamps, list[Stamps]]:
        try:
            return self._of_weights(), [self._of_texts(each) for each in (self.files, self.tokenizer_files) if each]
        except (LoadError, OSError):  # the load will say what is wrong with them
            return {}, []

    def _of_weights(self) -> Stamps:
        """Of all that the spec and the packed weights come from."""
        files = self.files
        beside = [] if files.chosen else ["config.json", *(file.name for file in find_weights(files)[:1])]
        return self._of(files, [*weight_files(files), *beside])

    def _of_texts(self, files: ModelFiles) -> Stamps:
        """Of all that a tokenizer, a template or the defaults may come from. A training run's logs lie there too."""
        names = [] if files.chosen else filter(_BESIDE_WEIGHTS.search, files.filenames())
        return {name: stamp for name, stamp in self._of(files, names).items() if stamp}

    def _of(self, files: ModelFiles, names: Iterable[str]) -> Stamps:
        return {name: self._stamp(files.folder / name, files.is_folder) for name in sorted(names)}

    def _stamp(self, path: Path, is_users: bool) -> tuple[object, ...] | None:
        try:
            status = path.stat()
        except OSError:
            return None
        if not is_users and path.is_symlink():  # a blob is named by its hash, but can be edited through the link
            return os.path.basename(os.path.realpath(path)), status.st_size, status.st_mtime_ns
        is_coarse = status.st_mtime_ns % 10**7 == 0
        if is_coarse and abs(time.time() - status.st_mtime) < _COARSEST_CLOCK_SECONDS:
            self.are_conclusive = False
        return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
