"""One model's two entries: its packed weights, and a summary of the rest for one tokenizer and set of options."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sideloop_kernels.cpu.codings import Coding
from sideloop_kernels.cpu.matrix import Matrix

from ...checkpoints.computed import ArrayTensor, JoinedTensor
from ...checkpoints.embeddings import Sketch
from ...checkpoints.gguf.choosing import full_name
from ...checkpoints.tensors import Readable
from ...families import bodies, layers, spec
from ...families.lengths import Lengths
from ...families.spec import ModelSpec
from ...params import SamplingParams
from ...protocol.options import LoadOptions
from ...protocol.stage import Stage
from ...runners.packed.weights import PackedRows, PackedWeights
from ...serving.request import RequestRules
from ...system import hardware
from ...vision.layout import ImageMarks
from ..summary import Identity, Profile, Summary, TowerFiles, Vision
from . import keys
from .codec import Codec, UnstorableError
from .entry import Draft, Entry, Label
from .stamps import FileStamps, short_digest
from .store import WEIGHTS, Store

_SPEC_PARTS = [
    each
    for module in (spec, bodies, layers)
    for each in vars(module).values()
    if getattr(each, "__module__", None) == module.__name__ and isinstance(each, type)
]
_CODEC = Codec(
    [
        *(*_SPEC_PARTS, Lengths, Stage, PackedWeights, PackedRows, ArrayTensor, JoinedTensor, Matrix, Coding),
        *(Summary, Profile, Identity, TowerFiles, Vision, ImageMarks, Sketch, Readable, RequestRules, SamplingParams),
    ]
)


class ModelCache:
    """No entry is used before every byte of it has been checked."""

    def __init__(self, stamps: FileStamps, options: LoadOptions) -> None:
        files, tokenizer_files = stamps.files, stamps.tokenizer_files
        self._stamps, self._store = stamps, Store()
        self._model, self._precision = full_name(files), options.quantization or options.dtype
        choices = files.chosen, options.revision, options.dtype, options.quantization, options.trust_remote_code
        self._key = short_digest(keys.installation(), self._model, choices)
        tokenizer = tokenizer_files and full_name(tokenizer_files)
        variant = short_digest(tokenizer, options.kv_cache_dtype, options.mm_processor_kwargs)
        self._weights_name, self._summary_name = f"{self._key}.{WEIGHTS}", f"{self._key}.{variant}.summary"
        self._has_summary = options.tokenizer is None or tokenizer_files is not None
        self.obstacle: str | None = None  # why an entry was not written

    def _label(self, name: str) -> Label:
        texts = None if name == self._weights_name else self._stamps.texts
        return Label(self._model, self._precision, short_digest(keys.software(), self._stamps.weights, texts))

    def _find(self, name: str) -> Entry | None:
        entry = self._store.open(name)
        return entry if entry and entry.label.stamps == self._label(name).stamps else None

    def _read(self, name: str, check_cancelled: Callable[[], None]) -> Any:
        # One that cannot fit goes the long way, to be refused with the figures.
        if (entry := self._find(name)) is None or entry.num_bytes > hardware.obtainable_memory():
            return None
        self._store.touch(name)
        return self._checked_content(name, entry, check_cancelled)

    def _checked_content(self, name: str, entry: Entry, check_cancelled: Callable[[], None]) -> Any:
        """None if the entry is damaged. It is then removed, so that this load writes it again."""
        if entry.is_sound(check_cancelled):
            return entry.read(_CODEC)
        entry.close()
        self._store.remove([self._store.folder / name])
        return None

    def _write(self, name: str, value: object, check_cancelled: Callable[[], None]) -> bool:
        try:
            if self._stamps.have_changed():
                raise UnstorableError("its files changed while they were read")
            if not self._stamps.are_conclusive:
                raise UnstorableError("its files were written too recently to tell a later edit by their times")
            self._store.write(name, Draft(_CODEC, self._label(name), value), check_cancelled)
        except (OSError, UnstorableError) as error:
            self.obstacle = str(error)
            return False
        return True

    def summary(self) -> Summary | None:
        found: Summary | None = self._read(self._summary_name, lambda: None) if self._has_summary else None
        return found

    def keep_summary(self, make: Callable[[], Summary]) -> None:
        if self._has_summary and self._find(self._weights_name) and not self._find(self._summary_name):
            try:
                self._write(self._summary_name, make(), lambda: None)
            except (OSError, UnstorableError) as error:
                self.obstacle = str(error)

    def weights(self, check_cancelled: Callable[[], None]) -> tuple[ModelSpec, PackedWeights[Matrix]] | None:
        found: tuple[ModelSpec, PackedWeights[Matrix]] | None = self._read(self._weights_name, check_cancelled)
        return found

    def weights_or(
        self, pack: Callable[[], PackedWeights[Matrix]], spec: ModelSpec, check_cancelled: Callable[[], None]
    ) -> tuple[PackedWeights[Matrix], bool]:
        """The weights, and whether they are mapped. Even their packer maps them, to share the pages with others."""
        self._stamps.note_downloads()
        if found := self.weights(check_cancelled):
            return found[1], True
        with self._store.taking_turns(self._key, self._stamps.files.name, check_cancelled):
            if found := self.weights(check_cancelled):
                return found[1], True
            weights = pack()
            is_written = self._write(self._weights_name, (spec, weights), check_cancelled)
            if not is_written or (entry := self._find(self._weights_name)) is None:
                return weights, False
        del weights  # first, so that the model is never resident twice
        if found := self._checked_content(self._weights_name, entry, check_cancelled):
            return found[1], True
        self.obstacle = "its entry was damaged as soon as it was written"
        return pack(), False
