"""A copy of a model's modules that shares its weights, and has its own mode, config and attention."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoints.tensors import Readable
from ..errors import LoadError
from .bnb_layers import bits_of, bnb_layers, check_not_replaced, held_tensors, precision_of, rewrap, scales_of
from .internals import (
    backward_hook_stores,
    buffers_of,
    forward_hooks,
    parameters_of,
    state_dict_hooks,
    unsaved_buffer_names,
)
from .peft_layers import inseparable_layer, peft_layers, remove_layers

_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")


def storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def named_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The entries of a state dict, without running its hooks."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, tensor in own_weights(module):
            yield f"{prefix}.{name}".lstrip("."), tensor


def own_weights(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in itertools.chain(parameters_of(module).items(), buffers_of(module).items()):
        if tensor is not None and name not in unsaved_buffer_names(module):
            yield name, tensor
    yield from scales_of(module).items()


@dataclass(frozen=True)
class ModelCopy:
    """`module` is in eval mode, and nobody else holds it."""

    module: Any
    device: torch.device
    cast_to: torch.dtype | None  # the precision that was asked for
    borrowed: frozenset[int]  # the addresses of the user's storages that it reads
    shares_weights: bool  # it has copied none of the user's tensors
    _offloaded: list[Tensor] = field(default_factory=list)

    @property
    def dtype(self) -> torch.dtype:
        """The coarsest precision among the weights, or that a quantized layer computes in."""
        floats = [p.dtype for p in self.module.parameters() if type(p) is nn.Parameter and p.is_floating_point()]
        dtypes: list[torch.dtype] = [*floats, *map(precision_of, bnb_layers(self.module).values())]
        return min(dtypes, key=lambda dtype: dtype.itemsize)

    @property
    def is_stock(self) -> bool:
        return type(self.module).__module__.startswith("transformers.models.")

    @property
    def on_one_device(self) -> bool:
        return len({parameter.device for parameter in self.module.parameters()}) == 1

    @property
    def num_bytes(self) -> int:
        scales = [scale for module in self.module.modules() for scale in scales_of(module).values()]
        return sum(tensor.nbytes for tensor in (*self.module.parameters(), *scales))

    def has_pluggable_attention(self) -> bool:
        """False also if transformers does not show it. The `native` runner then takes the model."""
        can_set = getattr(self.module, "_can_set_attn_implementation", lambda: False)
        return bool(self.module.is_backend_compatible() or can_set())

    def outline(self) -> dict[str, object]:
        """What two versions of a model have in common, with or without an adapter."""
        embeddings = self.module.get_input_embeddings()
        config = self.module.config.get_text_config(decoder=True)
        return {
            "the class": type(self.module).__name__,
            "the embeddings' shape": tuple(getattr(getattr(embeddings, "weight", None), "shape", ())),
            "the number of layers": getattr(config, "num_hidden_layers", None),
            "max_position_embeddings": getattr(config, "max_position_embeddings", None),
        }

    def without_lora(self) -> ModelCopy:
        """Less its LoRA layers, if they are all plain ones."""
        if not peft_layers(self.module) or inseparable_layer(self.module):
            return self
        remove_layers(module := copy_modules(self.module))
        return dataclasses.replace(self, module=module)

    def with_attention(self, implementation: str) -> Any:
        """Another copy of the modules, on the very same tensors."""
        module = copy_modules(self.module)
        for config in _configs(module):
            config._attn_implementation = implementation
        return module

    def offload(self) -> None:
        """Move to the host whatever the user does not also hold."""
        if self.device.type != "cpu" and self.on_one_device and not self._offloaded:
            self._offloaded.extend(p for p in self.module.parameters() if storage_address(p) not in self.borrowed)
            _move(self._offloaded, torch.device("cpu"))

    def restore(self) -> None:
        if self._offloaded:
            _move(self._offloaded, self.device)
            self._offloaded.clear()


def _move(tensors: list[Tensor], device: torch.device) -> None:
    with torch.inference_mode(False):
        for tensor in tensors:
            tensor.data = tensor.data.to(device)


def _configs(model: nn.Module) -> list[Any]:
    from transformers import PreTrainedConfig

    configs = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in configs if isinstance(config, PreTrainedConfig)}.values())


def has_trainers_forward(module: nn.Module) -> bool:
    """A wrapper that calls the module's own forward: accelerate's for mixed precision, or TRL's for its fused head."""
    forward = vars(module).get("forward")
    home = getattr(forward, "__globals__", {}).get("__name__", "")  # its `__module__` is that of what it wraps
    is_trls = home.startswith("trl.") and forward.__code__.co_name == "_fused_forward"  # type: ignore[union-attr]
    return is_trls or "_original_forward" in vars(module)


def copy_modules(model: nn.Module) -> Any:
    """A deep copy that keeps the same tensors and forward hooks."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        state = vars(module)
        for value in (
            *state.values(),
            *parameters_of(module).values(),
            *buffers_of(module).values(),
            *held_tensors(module),
        ):
            if isinstance(value, Tensor):
                memo[id(value)] = value
        for hook in (*forward_hooks(module).values(), *state_dict_hooks(module)):
            if not isinstance(getattr(hook, "__self__", None), nn.Module):  # copying it would copy its owner
                memo[id(hook)] = hook
        memo |= {id(store): OrderedDict() for store in backward_hook_stores(module)}
        if has_trainers_forward(module):  # which would call the user's module
            memo |= {id(state[name]): None for name in ("forward", "_original_forward") if name in state}
    copied = copy.deepcopy(model, memo)
    for original, module in zip(model.modules(), copied.modules(), strict=True):
        if has_trainers_forward(original):
            vars(module).pop("forward", None)
            vars(module).pop("_original_forward", None)
    return copied


def make_copy(
    module: Any,
    overlay: Mapping[str, Tensor],
    users_tensors: Collection[Tensor],
    device: torch.device,
    dtype: torch.dtype | None,
    *,
    cast_to: torch.dtype | None,
    private: bool,
) -> ModelCopy:
    """Make one of `module`, which is ours. Its tensors may be the user's, and are replaced, never written to."""
    from transformers import GenerationConfig

    weights = dict(named_weights(module))
    check_not_replaced(module, overlay)
    check_overlay(overlay, {name: tuple(tensor.shape) for name, tensor in weights.items()})
    tied = {id(weights[name]): tensor for name, tensor in overlay.items()}
    # A state dict that was copied has its tied tensors twice, and they should stay tied.
    overlay = {name: tied[id(weights[name])] if _same(tied[id(weights[name])], t) else t for name, t in overlay.items()}
    spread = hasattr(module, "hf_device_map") and len({tensor.device for tensor in weights.values()}) > 1
    uses = {name: id(tensor) for name, tensor in weights.items()}
    del weights  # so that each tensor can go as soon as it has been copied
    placed: dict[object, Tensor] = {}
    for prefix, owner in module.named_modules():
        for store in (parameters_of(owner), buffers_of(owner)):
            for name, old in list(store.items()):
                if old is None or (name == "weight" and bits_of(owner)):
                    continue
                full_name, is_parameter = f"{prefix}.{name}".lstrip("."), isinstance(old, nn.Parameter)
                given = overlay.get(full_name, tied.get(uses.get(full_name, 0)))
                key = uses.get(full_name, full_name), given if given is None else given.data_ptr()
                if key not in placed:
                    precision = dtype if dtype and is_parameter and old.is_floating_point() else old.dtype
                    # Models write to buffers that they do not save, such as their RoPE frequencies.
                    own = private or full_name not in uses
                    new = (old if given is None else given).detach()
                    new = new.to(old.device if spread else device, precision, copy=own)
                    placed[key] = nn.Parameter(new, requires_grad=False) if is_parameter else new
                store[name] = placed[key]
    for layer in bnb_layers(module).values():
        rewrap(layer, layer.weight.device if spread else device, cast_to, module.dtype, private)
    for owner in module.modules():
        owner.training = False  # not `eval()`, which some layers answer by merging into their weights
    for config in _configs(module):
        if getattr(config, "attn_logit_softcapping", None) and getattr(config, "_attn_implementation", None) == "sdpa":
            config._attn_implementation = "eager"  # older releases of transformers let sdpa drop the cap
        for name in _EXTRA_OUTPUTS:
            if getattr(config, name, False):
                setattr(config, name, False)
    module.generation_config = GenerationConfig(do_sample=False, use_cache=True)
    users = {storage_address(tensor) for tensor in users_tensors}
    borrowed = frozenset(users.intersection(storage_address(tensor) for _, tensor in named_weights(module)))
    return ModelCopy(module, device, cast_to, borrowed, shares_weights=borrowed == users)


def _same(first: Tensor, second: Tensor) -> bool:
    return first is second or (first.device == second.device and torch.equal(first, second))


def check_overlay(overlay: Mapping[str, Tensor | Readable], shapes: Mapping[str, tuple[int, ...]]) -> None:
    for name, tensor in overlay.items():
        if name not in shapes:
            raise LoadError(f"The state dict has {name!r}, which the model lacks. For a PEFT model, pass the model.")
        if tuple(tensor.shape) != shapes[name]:
            raise LoadError(f"{name} in the state dict has the shape {tuple(tensor.shape)}, not {shapes[name]}.")
