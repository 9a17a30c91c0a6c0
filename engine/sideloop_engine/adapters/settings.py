"""The options of a PEFT adapter: each is honoured, or has no effect on a result, or is refused by name."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Mapping
from typing import Any

from ..errors import LoadError
from ..protocol.checks import brief

_HONOURED = {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "target_modules", "exclude_modules"}
_HONOURED |= {"layers_to_transform", "layers_pattern"}
_WITHOUT_EFFECT = {
    *("peft_version", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "lora_dropout"),
    *("fan_in_fan_out", "megatron_core", "megatron_config", "qalora_group_size", "runtime_config", "velora_config"),
    # These act only through `init_lora_weights`, or on layers that are refused anyway.
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config", "ensure_weight_tying"),
}
_CHOICES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM"),
    "bias": ("none",),
    # The others, such as PiSSA and LoftQ, also change the base model's weights.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
# PEFT switches on each variant of LoRA by an option named in one of the first two ways.
_CHANGES_RESULT = re.compile(
    "use_.*|.*_config|modules_to_save|lora_bias|layer_replication|trainable_token_indices|target_parameters|alora_.*"
)


class AdapterSettings:
    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        for option, value in {"peft_type": None, **options}.items():
            is_foreign = bool(value) and not (option in _HONOURED or option in _WITHOUT_EFFECT or option in _CHOICES)
            if value not in _CHOICES.get(option, (value,)) or (is_foreign and _CHANGES_RESULT.fullmatch(option)):
                raise LoadError(
                    f"The adapter {name!r} has {option}={brief(value)}, which is not supported per request. "
                    "Merge it into its model, or pass the PeftModel itself to sideloop.load."
                )
            if is_foreign:  # PEFT writes out every default, and a new default leaves old results as they were
                warnings.warn(f"The adapter {name!r} has {option}={brief(value)}, which is ignored.", stacklevel=1)
        self._options = options

    def rank(self, module: str) -> int:
        return int(self._for_module("rank_pattern", module, self._options.get("r", 8)))

    def scale(self, module: str) -> float:
        alpha, rank = self._for_module("alpha_pattern", module, self._options.get("lora_alpha", 8)), self.rank(module)
        return float(alpha / (math.sqrt(rank) if self._options.get("use_rslora") else rank))

    def _for_module(self, option: str, module: str, default: float) -> float:
        patterns = (self._options.get(option) or {}).items()
        return next((value for pattern, value in patterns if re.match(rf"(.*\.)?({pattern})$", module)), default)

    def targets(self, module: str) -> bool:
        """Whether PEFT would adapt this module. With no targets named, the stored tensors decide."""
        targets, layers = self._options.get("target_modules"), self._options.get("layers_to_transform")
        if _names(self._options.get("exclude_modules"), module):
            return False
        if not targets or targets == "all-linear":
            return True
        if isinstance(targets, str) or module in targets or layers is None or layers == []:
            return _names(targets, module)
        holders = self._options.get("layers_pattern") or [r"[^.]*"]
        holder = holders if isinstance(holders, str) else "|".join(holders)
        layer = re.search(rf"(?:^|\.)(?:{holder})\.(?P<index>\d+)\.", module)
        chosen = [layers] if isinstance(layers, int) else layers
        return _names(targets, module) and layer is not None and int(layer["index"]) in chosen

    @property
    def names_targets(self) -> bool:
        return self._options.get("target_modules") not in (None, [], "all-linear")


def _names(patterns: Any, module: str) -> bool:
    if isinstance(patterns, str):
        return re.fullmatch(patterns, module) is not None
    return any(module == name or module.endswith(f".{name}") for name in patterns or ())
