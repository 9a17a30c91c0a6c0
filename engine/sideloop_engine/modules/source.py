"""Where a model's weights come from: files or a live model, with any state dict laid over them."""

from __future__ import annotations

import copy
import dataclasses
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..checkpoints.checkpoint import Checkpoint, read_checkpoint
from ..checkpoints.embeddings import EMBEDDINGS
from ..checkpoints.files import ModelFiles
from ..checkpoints.nesting import is_in_tower, quantization_of
from ..checkpoints.quantized.formats import join_quantized
from ..checkpoints.tensors import HeldTensor, Readable
from ..families.naming import by_spec_names
from ..families.spec import ModelSpec
from ..families.wrappers import WRAPPERS
from ..protocol.stage import WHOLE, Stage
from .bnb_layers import check_not_replaced
from .conversion import can_convert, move_converted
from .copies import ModelCopy, check_overlay, copy_modules, make_copy, named_weights
from .peft_layers import base_weights

# Given `check_cancelled`, it opens a loaded model's files again, or raises LoadError if their weights have changed.
Reopen = Callable[[Callable[[], None]], "FileSource"]


@dataclass(frozen=True)
class FileSource:
    files: ModelFiles
    config: Any
    trust_remote_code: bool
    overlay: dict[str, Tensor] = field(default_factory=dict)
    stage: Stage = WHOLE
    reopen: Reopen | None = field(default=None, kw_only=True)  # for an update
    model = None
    builds_views = True  # of the files, if it is built in the precision that they hold

    @property
    def name(self) -> str:
        return self.files.name

    def read_json(self, filename: str) -> dict[str, Any] | None:
        return self.files.read_json(filename)

    @cached_property
    def stored(self) -> Checkpoint:
        """The first use downloads the weights."""
        return read_checkpoint(self.files)

    def users_tensors(self) -> dict[str, Tensor]:
        return self.overlay

    def overlaid(self, state: Mapping[str, Tensor]) -> FileSource:
        replaced = self._tied_names(state) | state.keys()  # the newest come last, and so win under any other name
        kept = {name: tensor for name, tensor in self.overlay.items() if name not in replaced}
        return self.replace(overlay={**kept, **state})

    def replace(self, **changes: Any) -> FileSource:
        """Unlike `dataclasses.replace`, this keeps what was read from the files."""
        source = dataclasses.replace(self, **changes)
        vars(source)["stored"] = self.stored
        return source

    def _tied_names(self, state: Mapping[str, Tensor]) -> set[str]:
        """The old head, if the new state has embeddings that it is tied to, and the other way round."""
        is_tied = getattr(self.config, "tie_word_embeddings", False)
        return _vocabulary_names(self.overlay) if is_tied and _vocabulary_names(state) else set()

    def checkpoint(self, spec: ModelSpec, earlier: Mapping[str, Readable]) -> Checkpoint:
        """`earlier` stands in for the files, which may have changed since they were read."""
        quantization = quantization_of(self.config)
        stored = {} if quantization and earlier else join_quantized(self.stored.tensors, quantization)
        tensors, overlay = {**by_spec_names(spec, stored), **earlier}, _held("the state dict", self.overlay)
        overlay = {
            name: t for name, t in by_spec_names(spec, overlay).items() if not (self._wraps and is_in_tower(name))
        }
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        if spec.tied and not (tied := {f"{spec.embedding.name}.weight", f"{spec.head.name}.weight"}).isdisjoint(
            overlay
        ):
            shapes |= dict.fromkeys(tied, (spec.vocab_size, spec.hidden_size))
            tensors = {name: tensor for name, tensor in tensors.items() if name not in tied}
        check_overlay(overlay, shapes)
        return Checkpoint(self.name, tensors | overlay)

    @property
    def _wraps(self) -> bool:
        """Its config is the whole model's, and so a state dict may be too."""
        return self.config.model_type in WRAPPERS

    def model_copy(
        self, device: torch.device, dtype: torch.dtype | None, earlier: ModelCopy | None, private: bool = False
    ) -> ModelCopy:
        """`earlier` saves reading the files again."""
        if earlier is not None:
            module, users = copy_modules(earlier.module), self.overlay.values()
            return make_copy(
                module, _whole_names(module, self.overlay), users, device, None, cast_to=dtype, private=private
            )
        assert dtype is not None
        stored = getattr(torch, self.stored.main_dtype())  # names a damaged file, which transformers does not
        # A model's own code may keep the precision that it was built in anywhere.
        is_plain = self.builds_views and not self.trust_remote_code and not quantization_of(self.config)
        if device.type != "cpu" and is_plain and stored.itemsize == 2 and stored != dtype and can_convert():
            move_converted(module := self.build(stored), stored, dtype, device)
        else:
            module = self.build(dtype)
        # A view of a file would change or vanish when the user saves over it. Any other device gets copies anyway.
        return make_copy(module, {}, (), device, None, cast_to=dtype, private=device.type == "cpu")

    def build(self, dtype: torch.dtype) -> Any:
        from .pretrained import build_model

        return build_model(self.files, self.config, self.stored, dtype, self.trust_remote_code, self.stage)


@dataclass(frozen=True)
class LiveSource:
    model: Any
    overlay: dict[str, Tensor] = field(default_factory=dict)
    stage = WHOLE
    trust_remote_code = False

    @property
    def name(self) -> str:
        return str(getattr(self.model, "name_or_path", "") or type(self.model).__name__)

    @property
    def config(self) -> Any:
        config = copy.deepcopy(self.model.config)
        config.architectures = [type(self.model).__name__]
        vars(config).pop("auto_map", None)
        return config

    def read_json(self, filename: str) -> dict[str, Any] | None:
        """What `save_pretrained` would write."""
        config = getattr(self.model, filename.removesuffix(".json"), None)
        return None if config is None else dict(json.loads(config.to_json_string()))

    def users_tensors(self) -> dict[str, Tensor]:
        return dict(named_weights(self.model)) | self.overlay

    def overlaid(self, state: Mapping[str, Tensor]) -> LiveSource:
        own = dict(named_weights(self.model))
        state = _whole_names(self.model, state)
        check_not_replaced(self.model, state)
        check_overlay(state, {name: tuple(tensor.shape) for name, tensor in own.items()})
        replaced = {id(own[name]) for name in state}  # tied names go together
        kept = {name: tensor for name, tensor in self.overlay.items() if id(own.get(name)) not in replaced}
        return dataclasses.replace(self, overlay={**kept, **state})

    def checkpoint(self, spec: ModelSpec, earlier: Mapping[str, Readable]) -> Checkpoint:
        own = dict(named_weights(self.model))
        tied = {id(own[name]): tensor for name, tensor in self.overlay.items()}
        weights = {name: self.overlay.get(name, tied.get(id(tensor), tensor)) for name, tensor in own.items()}
        return Checkpoint(self.name, by_spec_names(spec, _held("the model", base_weights(self.model, weights))))

    def model_copy(
        self, device: torch.device, dtype: torch.dtype | None, earlier: ModelCopy | None, private: bool = False
    ) -> ModelCopy:
        module, users = copy_modules(self.model), self.users_tensors().values()
        return make_copy(module, self.overlay, users, device, dtype, cast_to=dtype, private=private)


Source = FileSource | LiveSource


def describe_config(source: Source) -> dict[str, Any]:
    """Its config.json, without the notes on where it came from."""
    stored = source.read_json("config.json") or {}
    return {key: value for key, value in stored.items() if key not in ("transformers_version", "_name_or_path")}


def _vocabulary_names(tensors: Mapping[str, Tensor]) -> set[str]:
    """Those of the tokens' embeddings and of the head."""
    return {name for name in tensors if EMBEDDINGS.search(name) and "position" not in name}


def _whole_names(model: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A state dict may be that of the model without its head, whose names lack a prefix."""
    prefix = f"{model.base_model_prefix}."
    own = {name for name, _ in named_weights(model)}
    return {prefix + name if name not in own and prefix + name in own else name: t for name, t in state.items()}


def _held(origin: str, tensors: Mapping[str, Tensor]) -> dict[str, Readable]:
    return {name: HeldTensor.of(origin, tensor) for name, tensor in tensors.items()}
