"""A model's files, in a folder or on the Hugging Face Hub."""

from __future__ import annotations

import codecs
import copy
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import LoadError
from .filenames import SMALL_FILES, filenames_in
from .repository import Choose, Repository


def untrusted_code(name: str) -> LoadError:
    return LoadError(f"{name!r} has model code of its own (auto_map). If you trust it, pass trust_remote_code=True.")


def starts_with_mark(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8


class ModelFiles:
    """`folder` has the small files at once. Weights are fetched one by one, after the config has been accepted."""

    def __init__(
        self,
        source: str | os.PathLike[str],
        revision: str | None,
        with_code: bool,
        check_cancelled: Callable[[], None],
        choose: Choose | None = None,
        *,
        is_named: Callable[[str], bool] = lambda _: False,
        update: bool = False,
        fetch_chosen: bool = True,
        before_download: Callable[[], None] = lambda: None,
    ) -> None:
        """`choose` may pick one of the files as the whole model. No other is then downloaded.
        Without it, the files are for a tokenizer or an adapter, and count as on disk without a model's weights.

        `is_named` says whether that choice would stand whatever other files there are.
        The Hub is asked only if the model is not on disk, or for an `update` to the revision's newest commit.
        """
        self.name = self.source = os.fspath(source)  # the name is for messages
        self.check_cancelled = check_cancelled
        path = Path(os.path.expanduser(self.name))
        self.is_folder = bool(self.name and os.path.isdir(path))
        self._repository: Repository | None = None
        if self.is_folder:
            if revision is not None:
                raise LoadError(f"revision={revision!r} applies to Hub models, and {self.name!r} is a folder.")
            self.folder = path.absolute()
            self.chosen = choose(self.filenames()) if choose else None
        elif os.path.isfile(path):
            if path.suffix == ".gguf":
                raise LoadError(
                    f"{self.name!r} is a GGUF file, which serves only as a model. Pass the original's folder."
                )
            raise LoadError(f"{self.name!r} is a file. Pass the folder that holds config.json and the weights.")
        elif not isinstance(source, str) or path.is_absolute() or self.name.startswith("."):
            raise LoadError(f"The folder {self.name!r} does not exist.")
        else:
            self._repository = repository = Repository(self.source, revision, check_cancelled, before_download)
            if update or not repository.open_from_disk(with_code, choose, is_named):
                repository.open_from_hub(with_code, choose or (lambda _: None), may_fall_back=not update)
            self.folder, self.chosen = repository.snapshot.folder, repository.chosen
            if self.chosen and fetch_chosen:
                self.fetch(self.chosen)

    @property
    def is_offline(self) -> bool:
        """The Hub was needed and is out of reach, so the cache stands in."""
        return self._repository is not None and self._repository.is_offline

    @property
    def commit(self) -> str | None:
        return None if self.is_folder else self.folder.name

    def within(self, subfolder: str) -> ModelFiles:
        inner = copy.copy(self)
        inner.folder, inner._repository = self.folder / subfolder, None  # noqa: SLF001
        for name in self.filenames():
            if name.startswith(f"{subfolder}/adapter_"):
                self.fetch(name)
        return inner

    def filenames(self) -> list[str]:
        """Fetched or not."""
        listed = self._repository.listing if self._repository else None
        return sorted({*(listed or ()), *filenames_in(self.folder)})

    @contextmanager
    def for_transformers(self, replaced: Mapping[str, bytes | None] | None = None) -> Iterator[Path]:
        """The folder, or a copy of its small files without byte-order marks, and with some replaced or left out."""
        names = [n for n in self.filenames() if SMALL_FILES.fullmatch(n) or n.endswith(".py")]
        paths = {name: self.folder / name for name in names if (self.folder / name).is_file()}
        if not replaced and not any(map(starts_with_mark, paths.values())):
            yield self.folder
            return
        contents = {name: path.read_bytes().removeprefix(codecs.BOM_UTF8) for name, path in paths.items()}
        with tempfile.TemporaryDirectory() as scratch:
            for name, content in {**contents, **(replaced or {})}.items():
                if content is not None:
                    Path(scratch, name).parent.mkdir(exist_ok=True)
                    Path(scratch, name).write_bytes(content)
            yield Path(scratch)

    def read_json(self, filename: str) -> dict[str, Any] | None:
        """A small file's object, or None if the model has no such file."""
        path = self.folder / filename
        if not path.is_file():
            return None
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise LoadError(f"{path} cannot be read as JSON: {error}") from error
        if not isinstance(content, dict):
            raise LoadError(f"{path} must hold a JSON object.")
        return content

    def fetch(self, filename: str) -> Path:
        """The path of a file, downloaded if need be. It is missing if the model has no such file."""
        if self._repository:
            self._repository.fetch(filename)
        return self.folder / filename

    def size_of(self, filename: str) -> int | None:
        """In bytes, fetched or not. None if the model has no such file, or the Hub does not say."""
        if (path := self.folder / filename).is_file():
            return path.stat().st_size
        return self._repository.size_of(filename) if self._repository else None
