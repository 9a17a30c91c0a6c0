"""Noticing that the user has changed a model."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .bnb_layers import INCIDENTAL, bits_of, layer_settings
from .checksums import checksums, portable_digests
from .internals import buffers_of, forward_hooks, unsaved_buffer_names, version_of
from .mps import one_thread_at_a_time
from .peft_layers import base_weights
from .source import Source, describe_config
from .stock import has_users_hook

_SAMPLES_PER_TENSOR = 16
_REST_BETWEEN_FULL_CHECKS = 20  # times as long as one takes
_SCALARS = (bool, int, float, str, type(None))
# What changes in the course of training without changing a result in eval mode.
_IGNORED = {*vars(nn.Module()), "gradient_checkpointing", "_output_capturing_hooks_installed", *INCIDENTAL}


def settings_of(model: nn.Module | None, *, portable: bool = False) -> list[Any]:
    """Each module's class and plain attributes, such as the adapters that are on and their scales.

    With `portable`, the place that the model was loaded from is left out.
    """
    ignored = _IGNORED | {"name_or_path"} if portable else _IGNORED
    found: list[Any] = []
    for module in model.modules() if model is not None else ():
        state = vars(module)
        found.append(type(module).__name__)
        if bits_of(module):
            found.append(("bitsandbytes", layer_settings(module)))
        for name in [name for name in state if name not in ignored]:
            value = state[name]
            if isinstance(value, _SCALARS):
                found.append((name, value))
            elif isinstance(value, list | dict):
                items = value.values() if isinstance(value, dict) else value
                found.append((name, [item for item in items if isinstance(item, _SCALARS)]))
    return found


def _wiring(source: Source, tensors: dict[str, Tensor]) -> list[Any]:
    """All that a model copy has copied, and so does not follow."""
    places = [(name, tensor.data_ptr(), tensor.dtype, tensor.shape) for name, tensor in tensors.items()]
    if (model := source.model) is None:
        return places
    modules = list(model.modules())
    hooks = [(*forward_hooks(module), "forward" in vars(module)) for module in modules]
    unsaved = [buffers_of(module).get(name) for module in modules for name in unsaved_buffer_names(module)]
    buffers = [(buffer.data_ptr(), version_of(buffer)) for buffer in unsaved if buffer is not None]
    return [places, settings_of(model), hooks, buffers, _plain(model.config)]


def _plain(value: Any) -> Any:
    fields = vars(value) if hasattr(value, "_attn_implementation") else value
    if isinstance(fields, dict):
        return {name: _plain(field) for name, field in fields.items() if name not in ("use_cache", "architectures")}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else repr(value)


def _versions(tensors: dict[str, Tensor]) -> list[object]:
    return list(map(version_of, tensors.values()))


def _spread_sample(tensor: Tensor) -> Tensor:
    """A view, which follows the tensor's values and keeps its address from being used again."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    count = min(_SAMPLES_PER_TENSOR, tensor.numel())
    return tensor.detach().as_strided((count,), (max(1, (extent - 1) // max(1, count - 1)),))


class Snapshot:
    """How a model or a state dict stood at one moment. Any thread may use it.

    The quick check costs a look at each module and two torch calls. Its version counters see an edit to any element,
    but miss fused optimizers and `.data`. Its samples see those, if they change a whole tensor. The full check reads
    every byte.
    """

    def __init__(self, source: Source) -> None:
        self.source, tensors = source, source.users_tensors()
        self.wiring, self._versions = _wiring(source, tensors), _versions(tensors)
        self._views: dict[tuple[bool, object, object], list[Tensor]] = defaultdict(list)
        for tensor in tensors.values():
            self._views[tensor.requires_grad, tensor.device, tensor.dtype].append(_spread_sample(tensor))
        self._samples = self._sample()
        self._frozen = {name: version_of(tensor) for name, tensor in tensors.items() if not tensor.requires_grad}
        self._checksums = self._take_checksums(tensors)
        self._failed_full_check = False
        self._last_full_check = 0.0  # when it began
        self._description: list[Any] | None = None
        self.is_hooked = source.model is not None and any(map(has_users_hook, source.model.modules()))

    def _sample(self) -> list[Tensor]:
        """As bytes, so that NaN equals itself. On a GPU, reading them waits for the caller's queued work."""
        samples = []
        for views in self._views.values():
            with one_thread_at_a_time(views[0].device):
                samples.append(torch.cat(views).view(torch.uint8).cpu())
        return samples

    def _take_checksums(self, tensors: dict[str, Tensor]) -> dict[str, object]:
        started = time.monotonic()
        taken = checksums(tensors)
        ended = time.monotonic()
        self._next_full_check = ended + _REST_BETWEEN_FULL_CHECKS * (ended - started)
        return taken

    def differs_only_in_adapter(self, earlier: Snapshot) -> bool:
        """Whether nothing but PEFT's layers can be trained, and all else is as it was."""
        model = self.source.model
        if model is None or self.source.overlay or (self.wiring, self._frozen) != (earlier.wiring, earlier._frozen):
            return False
        if any(tensor.requires_grad for tensor in base_weights(model, self.source.users_tensors()).values()):
            return False
        return all(self._checksums[name] == earlier._checksums[name] for name in self._frozen)

    def is_stale(self, is_in_use: Callable[[], bool] | None = None) -> bool:
        """By the quick check, and given `is_in_use` by the full one too.

        While requests are under way the full check is rationed, so that it cannot slow a batch of them.
        """
        if self.source.model is None and not self.source.overlay:
            return False
        tensors = self.source.users_tensors()
        if self._failed_full_check or not all(map(torch.equal, self._sample(), self._samples)):
            return True
        if _versions(tensors) != self._versions or _wiring(self.source, tensors) != self.wiring:
            return True
        if is_in_use and (time.monotonic() > self._next_full_check or not is_in_use()):
            self._check_fully()
        return self._failed_full_check

    def was_stale_by(self, moment: float) -> bool:
        """By both checks. One full check that began after that `time.monotonic` answers for every earlier moment."""
        if self.is_stale():
            return True
        if self._last_full_check <= moment:
            self._check_fully()
        return self._failed_full_check

    def _check_fully(self) -> None:
        started = time.monotonic()
        if self._take_checksums(self.source.users_tensors()) != self._checksums:
            self._failed_full_check = True
        self._last_full_check = started

    def describe(self, check_cancelled: Callable[[], None]) -> list[Any]:
        """The user's tensors and settings, for a fingerprint. Empty if all the weights come from files."""
        if self._description is None:
            model, tensors = self.source.model, self.source.users_tensors()
            settings = None if model is None else [describe_config(self.source), settings_of(model, portable=True)]
            self._description = [settings, portable_digests(tensors, check_cancelled)] if tensors else []
        return self._description
