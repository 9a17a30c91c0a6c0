"""One model's two entries: its packed weights, and a summary of the rest for one tokenizer and set of options."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sideloop_kernels.cpu.codings import Coding
from sideloop_kernels.cpu.matrix import Matrix

from ...checkpoints.computed import ArrayTensor, JoinedTensor
from ...checkpoints.embeddings import Sketch
from ...checkpoints.files import ModelFiles
from ...checkpoints.gguf.choosing import full_name
from ...checkpoints.tensors import Readable
from ...errors import LoadError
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
    """Make it before any of the model's files is read, so that an edit during the load shows."""

    def __init__(self, files: ModelFiles, tokenizer_files: ModelFiles | None, options: LoadOptions) -> None:
        self._files, self._tokenizer_files, self._store = files, tokenizer_files, Store()
        self._model, self._precision = full_name(files), options.quantization or options.dtype
        choices = files.chosen, options.revision, options.dtype, options.quantization, options.trust_remote_code
        self._key = keys.digest(keys.installation(), self._model, choices)
        tokenizer = tokenizer_files and full_name(tokenizer_files)
        variant = keys.digest(tokenizer, options.kv_cache_dtype, options.mm_processor_kwargs)
        self._weights_name, self._summary_name = f"{self._key}.{WEIGHTS}", f"{self._key}.{variant}.summary"
        self._has_summary = options.tokenizer is None or tokenizer_files is not None
        self._stamps = self._take_stamps()
        self.obstacle: str | None = None  # why an entry was not written

    def _take_stamps(self) -> list[keys.Stamps]:
        """Those of the weights first."""
        try:
            return [
                keys.weight_stamps(self._files),
                *map(keys.text_stamps, filter(None, (self._files, self._tokenizer_files))),
            ]
        except (LoadError, OSError):  # the load will say what is wrong with them
            return []

    def _is_unchanged(self) -> bool:
        """Apart from the weights that have been downloaded."""
        now = self._take_stamps()
        if not now or not self._stamps or None in now[0].values():
            return False
        self._stamps[0] = {name: stamp or now[0].get(name) for name, stamp in self._stamps[0].items()}
        return now == self._stamps

    def _label(self, name: str) -> Label:
        stamps = self._stamps[:1] if name == self._weights_name else self._stamps
        return Label(self._model, self._precision, keys.digest(keys.software(), stamps))

    def _find(self, name: str) -> Entry | None:
        entry = self._store.open(name)
        return entry if entry and entry.label.stamps == self._label(name).stamps else None

    def _read(self, name: str, check_cancelled: Callable[[], None]) -> Any:
        # One that cannot fit goes the long way, to be refused with the figures.
        if (entry := self._find(name)) is None or entry.num_bytes > hardware.obtainable_memory():
            return None
        self._store.touch(name)
        if name == self._weights_name:
            entry.bring_in(check_cancelled)
        return entry.read(_CODEC)

    def _write(self, name: str, value: object, check_cancelled: Callable[[], None]) -> None:
        try:
            if not self._is_unchanged():
                raise UnstorableError("its files changed while they were read")
            self._store.write(name, Draft(_CODEC, self._label(name), value), check_cancelled)
        except (OSError, UnstorableError) as error:
            self.obstacle = str(error)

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
        self._is_unchanged()  # stamps the weights that have just been downloaded
        if found := self.weights(check_cancelled):
            return found[1], True
        with self._store.taking_turns(self._key, self._files.name, check_cancelled):
            if found := self.weights(check_cancelled):
                return found[1], True
            weights = pack()
            self._write(self._weights_name, (spec, weights), check_cancelled)
            if (entry := self._find(self._weights_name)) is None:
                return weights, False
        del weights  # first, so that the model is never resident twice
        entry.bring_in(check_cancelled)
        return entry.read(_CODEC)[1], True
