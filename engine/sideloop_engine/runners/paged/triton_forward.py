"""Steps through the Triton kernels, and the check that they pass before they serve."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from sideloop_kernels import cuda
from sideloop_kernels.cuda.check import first_mismatch
from sideloop_kernels.cuda.tiling import chip_of
from sideloop_kernels.paging import AttentionLayer

from ...families.bodies import MLP, Attention, Branch
from ...families.layers import Activation, Linear, Norm, Parameter, Rope
from ...families.spec import Block, ModelSpec
from ...modules.stock import stock_spec
from ..eager.context import between_layers
from ..eager.probing import agree
from ..triton_support import UnfitHeadsError
from .forward import CacheLayout, Forward, Rehearsal, StepAttention, StockForward
from .packing import Inputs
from .stock import Outputs, StockModel

# The kinds of part that `SpecForward` computes, each with the optional fields that it honours.
_IMPLEMENTED: dict[type, tuple[str, ...]] = {
    ModelSpec: ("embedding_scale", "logit_scale"),
    Branch: ("residual_scale",),
    Attention: ("head_norms",),
    Linear: ("bias",),
    **dict.fromkeys((Block, MLP, Activation, Norm, Parameter, Rope), ()),
}


def triton_attention(inputs: Inputs) -> StepAttention:
    def attend(
        queries: Tensor, keys: Tensor, values: Tensor, cache: Tensor, attention: AttentionLayer, sinks: Tensor | None
    ) -> Tensor:
        cuda.store(keys, values, cache, inputs.rows)
        return cuda.attend(queries, cache, inputs.rows, attention, sinks)

    return attend


class SpecForward:
    """A spec's blocks, with one kernel for each stretch between the model's own linear modules."""

    def __init__(self, stock: StockModel, spec: ModelSpec, attentions: tuple[AttentionLayer, ...]) -> None:
        self._stock, self._spec, self._attentions = stock, spec, attentions
        self._modules = dict(stock.module.named_modules())
        self._ropes = {attention.rope.name for attention in spec.attentions if attention.rope}

    @staticmethod
    def implements(spec: ModelSpec) -> bool:
        for part in spec.parts:
            optional = [field for field in dataclasses.fields(part) if field.default is not dataclasses.MISSING]
            changed = {field.name for field in optional if getattr(part, field.name) != field.default}
            if type(part) not in _IMPLEMENTED or not changed.issubset(_IMPLEMENTED[type(part)]):
                return False
        return all(a.rope is None or a.rope.size == a.head_size for a in spec.attentions)

    def __call__(self, inputs: Inputs, cache: Sequence[Tensor]) -> Outputs:
        with self._stock.adapters.applying(inputs, cuda.add_adapters):
            hidden = self._decode(inputs, cache)
        logits = self._modules[self._spec.head.name](hidden[inputs.wanted])
        return Outputs(_scaled(logits, self._spec.logit_scale), hidden)

    def _norm(self, norm: Norm | None) -> tuple[Any, float]:
        assert norm is not None
        return self._modules[norm.name].weight, self._modules[norm.name].variance_epsilon

    def _decode(self, inputs: Inputs, cache: Sequence[Tensor]) -> Tensor:
        spec, modules, layers = self._spec, self._modules, zip(cache, self._attentions, strict=True)
        residual, delta = _scaled(modules[spec.embedding.name](inputs.tokens), spec.embedding_scale), None
        angles = {
            name: [table[0] for table in modules[name](residual, inputs.rope_positions[None])] for name in self._ropes
        }
        for branch in spec.branches:
            between_layers()
            x, body = cuda.add_and_norm(residual, delta, *self._norm(branch.norm)), branch.body
            assert isinstance(body, Attention | MLP)
            parts = [part for each in body.projections for part in modules[each.name](x).split(each.slices, -1)]
            if isinstance(body, MLP):
                x = cuda.swiglu(*parts)
            else:
                (q, k, v), (own, attention) = (part.unflatten(1, (-1, body.head_size)) for part in parts), next(layers)
                if body.rope is None:
                    cuda.store(k, v, own, inputs.rows)
                else:
                    (q_gain, epsilon), (k_gain, _) = list(map(self._norm, body.head_norms)) or [(None, 0.0)] * 2
                    cos, sin = angles[body.rope.name]
                    q = cuda.rotate_and_store(q, k, v, cos, sin, own, inputs.rows, q_gain, k_gain, epsilon)
                x = cuda.attend(q, own, inputs.rows, attention).flatten(1)
            delta = _scaled(modules[body.output.name](x), branch.residual_scale)
        return cuda.add_and_norm(residual, delta, *self._norm(spec.final_norm))


def _scaled(values: Tensor, scale: float) -> Tensor:
    return values if scale == 1 else values * scale


def check_heads(layout: CacheLayout, dtypes: Iterable[torch.dtype]) -> None:
    capability = chip_of(layout.device).capability
    for layer, dtype in itertools.product(layout.attentions, dtypes):
        if not cuda.supports(layer, dtype, capability):
            raise UnfitHeadsError(f"they do not take {dtype} heads of size {layer.key_size} on this GPU")


def checked_triton_forward(stock: StockForward, layout: CacheLayout, rehearsal: Rehearsal, expected: Tensor) -> Forward:
    """Raises, with the reason, unless the kernels give what torch gave: `expected`."""
    device, dtype, distinct = layout.device, layout.dtype, dict.fromkeys(layout.attentions)
    check_heads(layout, [dtype])
    if kernel := first_mismatch(distinct, dtype, device, layout.block_size):
        raise RuntimeError(f"{kernel} disagrees with its reference")
    forward: Forward = dataclasses.replace(stock, attention_for=triton_attention, adapter_kernel=cuda.add_adapters)
    if (spec := stock_spec(stock.model.module)) and SpecForward.implements(spec):
        forward = SpecForward(stock.model, spec, layout.attentions)
    if not agree(rehearsal.run(forward).flatten(0, 1), expected.flatten(0, 1), dtype):
        raise RuntimeError("the model's logits through them disagree with torch's")
    return forward
