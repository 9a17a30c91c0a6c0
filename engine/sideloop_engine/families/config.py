"""Reading a transformers config, so that a setting which a family overlooks makes it decline."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from ..protocol.checks import brief
from .spec import ModelSpec

_TRAINING = ("*_dropout", "*_pdrop", "router_aux_loss_coef", "router_jitter_noise", "output_router_logits")
_NO_BEARING = ("*_token_id", "initializer_range", "use_cache", "pretraining_tp", *_TRAINING)
# transformers' shared code, or other engines, honour these in any config. Other keys that its class lacks are notes.
_UNDECLARED = (
    *("sliding_window", "layer_types", "attention_chunk_size", "per_layer_config", "kv_sharing_modes"),
    *("rope_interleaved", "dual_chunk_attention_config"),
)


class DeclinedError(Exception):
    """Its text names what the family does not implement."""


class Config:
    """Its attributes are the config's. It records which ones are read."""

    def __init__(self, config: Any) -> None:
        self.unrecorded, self._known = config, {*_NO_BEARING}

    def __getattr__(self, key: str) -> Any:
        self._known.add(key)
        return getattr(self.unrecorded, key)

    def has(self, key: str) -> bool:
        """Whether its class declares the key, which a stray note in config.json does not change."""
        return hasattr(type(self.unrecorded), key)

    def require(self, key: str, *implemented: object) -> Any:
        if (value := getattr(self, key, None)) not in implemented:
            raise DeclinedError(f"{key}={brief(value)}")
        return value

    def ignore(self, *patterns: str) -> None:
        """These keys, which may have wildcards, cannot change what this model computes."""
        self._known.update(patterns)

    def check_all_read(self) -> None:
        from transformers import PreTrainedConfig

        stored, common = self.unrecorded.to_dict(), {field.name for field in dataclasses.fields(PreTrainedConfig)}
        defaults = {f.name: f.default for f in dataclasses.fields(self.unrecorded) if f.name not in common}
        changed = [key for key, default in defaults.items() if stored.get(key, default) != default]
        changed += [key for key in _UNDECLARED if stored.get(key)] + ["is_causal"] * (stored.get("is_causal") is False)
        for key in changed:
            if not any(fnmatchcase(key, pattern) for pattern in self._known):
                raise DeclinedError(f"{key}={brief(stored[key])}")


class Family(NamedTuple):
    model_type: str
    class_name: str  # of transformers' causal model
    describe: Callable[[Config], ModelSpec]
