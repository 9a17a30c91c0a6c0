"""Which formats can be read, and which reader each layer goes to."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...errors import LoadError
from ..tensors import Readable
from .scaled import mxfp4_experts, scaled_matrix
from .stored import Stored
from .transposed import transposed_matrix

_FORMATS = (
    *("pack-quantized", "int-quantized", "naive-quantized", "float-quantized", "mixed-precision"),
    *("mxfp4-pack-quantized", "nvfp4-pack-quantized"),
)
# Activations and the cache are not rounded as the checkpoint planned, so their scales go unused.
_UNUSED = (
    "input_scale",
    "input_zero_point",
    "input_global_scale",
    "activation_scale",
    "q_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
    "output_scale",
)


def unreadable_setting(settings: Mapping[str, Any]) -> str | None:
    """Of a `quantization_config`."""
    groups = (settings.get("config_groups") or {}).values()
    widths = {(group.get("weights") or {}).get("num_bits", 8) for group in groups if isinstance(group, dict)}
    allowed: dict[str, dict[str, tuple[object, ...]]] = {
        "awq": {"bits": (4,), "version": (None, "gemm", "GEMM"), "format": (None, "gemm")},
        "gptq": {
            "bits": (4, 8),
            "checkpoint_format": (None, "gptq", "gptq_v2"),
            "format": (None, "gptq", "gptq_v2"),
            "pack_dtype": (None, "int32"),
        },
        "compressed-tensors": {"format": _FORMATS, "transform_config": (None, {}), "num_bits": (4, 8)},
        "fp8": {},
        "mxfp4": {},
    }
    method = getattr(method := settings.get("quant_method"), "value", method)  # a live model's is an enum
    given = {**settings, "quant_method": method, "num_bits": min(widths - {4, 8}, default=8)}
    checks = allowed.get(str(method), {"quant_method": ()})
    return next((f"{key}={given.get(key)!r}" for key, known in checks.items() if given.get(key) not in known), None)


def join_quantized(tensors: Mapping[str, Readable], settings: Mapping[str, Any] | None) -> Mapping[str, Readable]:
    """`settings` are the `quantization_config`. Layers that were left as floats stay as they are."""
    if not settings:
        return tensors
    stored, joined = Stored(tensors, settings), {}
    for name, tensor in tensors.items():
        layer, _, last = name.rpartition(".")
        try:
            if last == "qweight":
                joined[f"{layer}.weight"] = transposed_matrix(stored, layer)
            elif last in ("weight_scale", "weight_scale_inv"):
                joined[f"{layer}.weight"] = scaled_matrix(stored, layer, last)
            elif last.endswith("proj_blocks"):
                joined |= mxfp4_experts(stored, name.removesuffix("_blocks"))
            elif last in _UNUSED:
                del stored.rest[name]
        except (ValueError, IndexError, ZeroDivisionError) as error:
            raise LoadError(f"The tensors of {layer} in {tensor.origin} do not fit together ({error}).") from error
    return stored.rest | joined
