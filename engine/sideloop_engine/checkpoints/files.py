"""A model's files, in a folder or on the Hugging Face Hub."""

from __future__ import annotations

import codecs
import copy
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub import errors as hub_errors
from huggingface_hub.file_download import repo_folder_name

from ..errors import LoadError
from ..system.progress import cancellable_bar

_SMALL_FILES = re.compile(
    r"((adapter_|generation_|(pre)?processor_)?config|(model\.safetensors|pytorch_model\.bin)\.index|special_tokens_map|added_tokens)\.json"
    r"|(chat_template|vocab|tokenizer|tokenizer_config)\.json|(merges|vocab)\.txt|[^/]*\.(jinja|model|tiktoken)"
    r"|tekken\.json|additional_chat_templates/[^/]*\.jinja"
)
_LANDMARKS = ("config.json", "tokenizer_config.json", "adapter_config.json")
_HUB_TIMEOUT_SECONDS = 10


def untrusted_code(name: str) -> LoadError:
    return LoadError(f"{name!r} has model code of its own (auto_map). If you trust it, pass trust_remote_code=True.")


def starts_with_mark(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8


def _filenames_in(folder: Path) -> list[str]:
    """Of its subfolders, only the adapters, the templates and GGUF files."""
    patterns = ("*", "*/adapter_config.json", "additional_chat_templates/*", "*/*.gguf")
    paths = [path for pattern in patterns for path in folder.glob(pattern)]
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


class ModelFiles:
    """`folder` has the small files at once. Weights are fetched one by one, after the config has been accepted."""

    def __init__(
        self,
        source: str | os.PathLike[str],
        revision: str | None,
        with_code: bool,
        check_cancelled: Callable[[], None],
        choose: Callable[[list[str]], str | None] = lambda _: None,
    ) -> None:
        """`choose` may pick one of the files as the whole model. No other is then downloaded."""
        self.name = self.source = os.fspath(source)  # the name is for messages
        self.chosen: str | None = None
        self.check_cancelled = check_cancelled
        path = Path(os.path.expanduser(self.name))
        self.is_folder = bool(self.name and os.path.isdir(path))
        self._on_hub = not self.is_folder
        self._listed: list[str] = []  # on the Hub
        if not self._on_hub:
            if revision is not None:
                raise LoadError(f"revision={revision!r} applies to Hub models, and {self.name!r} is a folder.")
            self.folder = path.absolute()
            self.chosen = choose(self.filenames())
        elif os.path.isfile(path):
            if path.suffix == ".gguf":
                raise LoadError(
                    f"{self.name!r} is a GGUF file, which serves only as a model. Pass the original's folder."
                )
            raise LoadError(f"{self.name!r} is a file. Pass the folder that holds config.json and the weights.")
        elif not isinstance(source, str) or path.is_absolute() or self.name.startswith("."):
            raise LoadError(f"The folder {self.name!r} does not exist.")
        else:
            with self._explaining_hub_errors(revision):
                self.folder = self._snapshot(revision, with_code, choose)

    def _cached(self, revision: str | None) -> Path | None:
        repository = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=self.source, repo_type="model"))
        reference = repository / "refs" / (revision or "main")
        folder = repository / "snapshots" / (reference.read_text().strip() if reference.is_file() else reference.name)
        return folder if folder.is_dir() else None

    def _snapshot(self, revision: str | None, with_code: bool, choose: Callable[[list[str]], str | None]) -> Path:
        """Not `snapshot_download`, which waits for ever on a stalled network, even for a model that is cached."""
        cached = self._cached(revision)
        try:
            info = huggingface_hub.model_info(self.source, revision=revision, timeout=_HUB_TIMEOUT_SECONDS)
        except Exception as error:
            if cached is None:
                raise
            self._on_hub = False  # make do with the cache, and let each file's reader say if it is missing
            older = [] if revision else sorted(cached.parent.iterdir(), key=os.path.getmtime, reverse=True)
            holders = {name: folder for folder in reversed([cached, *older]) for name in _filenames_in(folder)}
            try:
                self.chosen = choose(sorted(holders))
            except LoadError as refusal:
                raise LoadError(f"{refusal} That is in the cache, since the Hub is out of reach: {error}") from error
            if not self.chosen and not any((cached / name).is_file() for name in _LANDMARKS):
                raise
            return holders.get(self.chosen or "", cached)
        self._listed = names = [file.rfilename for file in info.siblings or ()]
        if chosen := choose(names):
            self.chosen = chosen
            if cached and cached.name == info.sha:
                return cached
            return self._download(chosen, revision, quiet=False).parents[chosen.count("/")]
        wanted = [name for name in names if _SMALL_FILES.fullmatch(name) or (with_code and name.endswith(".py"))]
        wanted = wanted or [name for name in names if name.endswith("/adapter_config.json")][:1]
        if not wanted:
            raise LoadError(f"{self.name!r} has no config.json, so it is not a model in the transformers format.")
        if cached is None or cached.name != info.sha:  # asking by revision records it for offline use
            cached = self._download(wanted[0], revision, quiet=True).parents[wanted[0].count("/")]
        for name in wanted:
            if not (cached / name).is_file():
                self._download(name, cached.name, quiet=True)
        return cached

    @property
    def is_offline(self) -> bool:
        return not self.is_folder and not self._on_hub

    @property
    def commit(self) -> str | None:
        return None if self.is_folder else self.folder.name

    def within(self, subfolder: str) -> ModelFiles:
        inner = copy.copy(self)
        inner.folder, inner._on_hub, inner._listed = self.folder / subfolder, False, []  # noqa: SLF001
        for name in self._listed:
            if name.startswith(f"{subfolder}/adapter_"):
                self.fetch(name)
        return inner

    def filenames(self) -> list[str]:
        """Fetched or not."""
        return sorted({*self._listed, *_filenames_in(self.folder)})

    @contextmanager
    def for_transformers(self, replaced: Mapping[str, bytes | None] | None = None) -> Iterator[Path]:
        """The folder, or a copy of its small files without byte-order marks, and with some replaced or left out."""
        names = [n for n in self.filenames() if _SMALL_FILES.fullmatch(n) or n.endswith(".py")]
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
        if self._on_hub and not (self.folder / filename).is_file():
            commit = self.folder.name
            with self._explaining_hub_errors(commit), suppress(hub_errors.RemoteEntryNotFoundError):
                self._download(filename, commit, quiet=False)
        return self.folder / filename

    def _download(self, filename: str, revision: str | None, *, quiet: bool) -> Path:
        bar = cancellable_bar(self.check_cancelled, quiet=quiet)
        return Path(huggingface_hub.hf_hub_download(self.source, filename, revision=revision, tqdm_class=bar))

    @contextmanager
    def _explaining_hub_errors(self, revision: str | None) -> Iterator[None]:
        try:
            yield
        except LoadError:
            raise
        except Exception as error:
            raise LoadError(self._explain(error, revision)) from error

    def _explain(self, error: BaseException, revision: str | None) -> str:
        name, sign_in = repr(self.name), "run `hf auth login` or set HF_TOKEN"
        causes = (error, error.__cause__)
        if any(isinstance(cause, hub_errors.GatedRepoError) for cause in causes):
            return f"{name} is gated. Ask for access at https://huggingface.co/{self.source}, then {sign_in}."
        if isinstance(error, hub_errors.RevisionNotFoundError):
            return f"{name} has no revision {revision!r}."
        statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
        if statuses & {401, 403, 404} or isinstance(error, hub_errors.HFValidationError):
            return (
                f"{name} was not found: it is neither a folder nor a model that the Hugging Face Hub shows you. "
                f"Check the spelling. If the model is private or gated, {sign_in}."
            )
        return f"{name} is not a folder, and could not be fetched from the Hugging Face Hub: {error}"
