"""Cutting a stock transformers model down to one pipeline stage, with its own `forward` still in charge.

Layers before the stage become stand-ins, the last of which returns the incoming activations. So whatever the model
does to its embeddings, or between its layers, happens just as it does in the whole model. Without incoming
activations the stage is a small model in its own right, which the paged runner's checks can judge as any other.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutput

from ..errors import UnsupportedError
from ..protocol.stage import Stage
from .internals import children_of


class _Current(threading.local):
    incoming: Tensor | None = None
    entered: list[Tensor] | None = None


_current = _Current()


@contextlib.contextmanager
def receiving(incoming: Tensor | None) -> Iterator[None]:
    """`incoming` has a row for each token."""
    _current.incoming = incoming
    try:
        yield
    finally:
        _current.incoming = None


class _EndOfStage(BaseException):
    pass


def _hidden_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs["hidden_states"]


class _StandIn:
    """An earlier layer's `forward`. What the stage must not depend on is NaN, so that a dependence shows."""

    def __init__(self, is_nearest: bool) -> None:
        self.is_nearest = is_nearest
        self.extras: int | None = None  # how many more values a real layer returns, if it returns a tuple

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hidden, incoming = _hidden_of(args, kwargs), _current.incoming
        if incoming is not None:
            hidden = incoming[None] if self.is_nearest else hidden
        elif self.is_nearest and _current.entered is not None:
            _current.entered.append(hidden)
        return hidden if self.extras is None else (hidden, *[None] * self.extras)


class _StandInEmbedding(nn.Module):
    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(0.1, 3, like.shape[1]).to(like.dtype)[None], requires_grad=False)

    def forward(self, input_ids: Tensor) -> Tensor:
        values = (input_ids[..., None] * self.weight.float()).sin().to(self.weight.dtype)
        return values if _current.incoming is None else values * math.nan


def _end_stage(module: nn.Module, args: Any, output: Any) -> None:
    raise _EndOfStage(output[0] if isinstance(output, tuple) else output)


def find_layers(model: Any) -> tuple[str, nn.ModuleList]:
    count, decoder = model.config.get_text_config(decoder=True).num_hidden_layers, model.get_decoder()
    inside = set(map(id, decoder.modules()))
    for path, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == count and id(module) in inside:
            return path, module
    raise UnsupportedError("paged", "it has no single list of layers to divide among stages")


def staged_class(whole: type, stage: Stage) -> type:
    """A subclass that drops the other stages' layers as it is made, so that their weights are never read."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        whole.__init__(self, *args, **kwargs)  # type: ignore[misc]
        path, layers = find_layers(self)
        head = sum(p.numel() for p in self.get_output_embeddings().parameters())
        self.stage_layers = own = stage.layers(
            len(layers), head * len(layers) / sum(p.numel() for p in layers.parameters())
        )
        others = [index for index in range(len(layers)) if index not in own]
        for index in others:
            children_of(layers[index]).clear()
            layers[index].forward = _StandIn(is_nearest=index == own.start - 1)
        ignored = rf"(^|\.){path.rpartition('.')[2]}\.({'|'.join(map(str, others))})\."
        ignored_already = getattr(self, "_keys_to_ignore_on_load_unexpected", None) or ()
        self._keys_to_ignore_on_load_unexpected = {*ignored_already, ignored}  # or transformers would log them

    @functools.wraps(whole.forward)  # type: ignore[attr-defined]
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return whole.forward(self, *args, **kwargs)  # type: ignore[attr-defined]
        except _EndOfStage as end:
            hidden, wanted = end.args[0], kwargs.get("logits_to_keep")
            self.gives = hidden.new_empty(hidden.shape[2:])
            return CausalLMOutput(logits=(hidden[:, wanted] if isinstance(wanted, Tensor) else hidden).flatten(2))

    members = {"__init__": __init__, "forward": forward, "__module__": whole.__module__, "gives": None, "takes": None}
    return type(whole.__name__, (whole,), members)


def trim_ends(model: Any, stage: Stage) -> None:
    """After loading, so that a head that is tied to the embeddings has its weights."""
    if not stage.is_last:
        _replace(model, model.get_output_embeddings(), nn.Identity())
        find_layers(model)[1][model.stage_layers[-1]].register_forward_hook(_end_stage)
    if not stage.is_first:
        _replace(model, embeddings := model.get_input_embeddings(), _StandInEmbedding(embeddings.weight))


def _replace(model: nn.Module, old: nn.Module, new: nn.Module) -> None:
    for path in [path for path, module in model.named_modules(remove_duplicate=False) if module is old]:
        model.set_submodule(path, new)


def check_boundaries(model: Any, tokens: Tensor) -> None:
    """Fit the stand-ins, learn `takes` and `gives`, and refuse a model whose layers share more than one tensor."""
    layers = find_layers(model)[1]
    stand_ins = [layer.forward for layer in layers if isinstance(layer.forward, _StandIn)]
    for extras in (None, 0, 1, 2):
        for stand_in in stand_ins:
            stand_in.extras = extras
        try:
            entered, outputs = _run_watched(model, [layers[index] for index in model.stage_layers], tokens)
        except UnsupportedError:
            raise
        except Exception:
            continue
        if all(len(output) - 1 == extras if isinstance(output, tuple) else extras is None for output in outputs):
            break
    else:
        raise UnsupportedError("paged", "it does not run with only some of its layers")
    if len(outputs) != len(model.stage_layers) or len(entered) > 1:
        raise UnsupportedError("paged", "it does not run each layer exactly once")
    shares = any(value is not None for output in outputs if isinstance(output, tuple) for value in output[1:])
    if entered and not shares:
        model.takes = entered[0].new_empty(entered[0].shape[2:])
        with receiving(entered[0][0]):
            shares = bool(_call(model, tokens).isnan().any())
    if shares or any((o[0] if isinstance(o, tuple) else o).shape[:2] != (1, len(tokens)) for o in outputs):
        raise UnsupportedError("paged", "its layers pass on more than one state for each token")


def _call(model: Any, tokens: Tensor) -> Tensor:
    logits: Tensor = model(input_ids=tokens[None], use_cache=False, return_dict=True).logits
    return logits


def _run_watched(model: Any, own: list[nn.Module], tokens: Tensor) -> tuple[list[Tensor], list[Any]]:
    outputs: list[Any] = []
    containers: list[tuple[Any, int]] = []

    def before(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        containers[:] = [(v, len(v)) for v in (*args, *kwargs.values()) if isinstance(v, MutableMapping | list)]

    def after(module: nn.Module, args: Any, output: Any) -> None:
        if any(len(container) != size for container, size in containers):
            raise UnsupportedError("paged", "its layers pass on more than one state for each token")
        outputs.append(output)

    hooks = [layer.register_forward_pre_hook(before, with_kwargs=True) for layer in own]
    hooks += [layer.register_forward_hook(after, prepend=True) for layer in own]
    entered: list[Tensor] = []
    _current.entered = entered
    try:
        _call(model, tokens)
    finally:
        _current.entered = None
        for hook in hooks:
            hook.remove()
    return entered, outputs
