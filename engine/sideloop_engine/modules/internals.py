"""What torch keeps private about a module or a tensor, and offers no public way to read."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import LoadError

Store = Callable[[nn.Module], Any]


def _store(register: Callable[[nn.Module], object], kind: type = dict) -> Store:
    """Reads the attribute in which a module keeps what `register` adds. That is found by trying, and not by name."""

    @functools.cache
    def name() -> str:
        register(probe := nn.Module())
        for found, value in vars(probe).items():
            if isinstance(value, kind) and value:
                return found
        raise LoadError(
            f"sideloop cannot read the modules of torch {torch.__version__}. Upgrade sideloop, or install an earlier "
            "torch. Models that the fused or cuda runner reads from files do not need this."
        )

    return lambda module: getattr(module, name())


def _no_hook(*_: object) -> None:
    pass


# Each is the module's own dict or set, so a change to it bypasses the hooks and patches on torch's `register_*`.
parameters_of = _store(lambda probe: probe.register_parameter("x", None))
buffers_of = _store(lambda probe: probe.register_buffer("x", None))
unsaved_buffer_names = _store(lambda probe: probe.register_buffer("x", None, persistent=False), set)
children_of = _store(lambda probe: probe.add_module("x", None))
hooks_before_forward = _store(lambda probe: probe.register_forward_pre_hook(_no_hook))
hooks_after_forward = _store(lambda probe: probe.register_forward_hook(_no_hook))
_BACKWARD_HOOKS = [
    _store(lambda probe: probe.register_full_backward_hook(_no_hook)),
    _store(lambda probe: probe.register_full_backward_pre_hook(_no_hook)),
]
_STATE_DICT_HOOKS = [
    _store(lambda probe: probe.register_state_dict_post_hook(_no_hook)),
    _store(lambda probe: probe.register_load_state_dict_pre_hook(_no_hook)),
]


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    """Those that run before its forward and after it, by torch's ids."""
    return {**hooks_before_forward(module), **hooks_after_forward(module)}


def backward_hook_stores(module: nn.Module) -> list[dict[int, Any]]:
    return [store(module) for store in _BACKWARD_HOOKS]


def state_dict_hooks(module: nn.Module) -> list[Any]:
    return [hook for store in _STATE_DICT_HOOKS for hook in store(module).values()]


def version_of(tensor: Tensor) -> object:
    """Differs after an edit in place. If torch does not show its counter, it differs every time."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", object())
