"""Steps through the Triton kernels, and the check that they pass before they serve."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sideloop_kernels import cuda
from sideloop_kernels.cuda.check import first_mismatch
from sideloop_kernels.paging import Attention

from ...modules.stock import has_stock_layers
from ..eager.context import between_layers
from ..eager.probing import agree
from .forward import CacheLayout, Forward, Rehearsal, StepAttention, StockForward
from .packing import Inputs
from .stock import Outputs, StockModel


def triton_attention(inputs: Inputs) -> StepAttention:
    def attend(
        queries: Tensor, keys: Tensor, values: Tensor, cache: Tensor, attention: Attention, sinks: Tensor | None
    ) -> Tensor:
        cuda.store(keys, values, cache, inputs.rows)
        return cuda.attend(queries, cache, inputs.rows, attention, sinks)

    return attend


@dataclass(frozen=True)
class LlamaForward:
    """The Llama family's layers, with one kernel for each stretch between their own linear modules."""

    stock: StockModel
    attentions: tuple[Attention, ...]

    def __call__(self, inputs: Inputs, cache: Sequence[Tensor]) -> Outputs:
        with self.stock.adapters.applying(inputs, cuda.add_adapters):
            hidden = self._decode(inputs, cache)
        return Outputs(self.stock.module.lm_head(hidden[inputs.wanted]), hidden)

    def _decode(self, inputs: Inputs, cache: Sequence[Tensor]) -> Tensor:
        model, rows = self.stock.module.model, inputs.rows
        residual, delta = model.embed_tokens(inputs.tokens), None
        cos, sin = (angles[0] for angles in model.rotary_emb(residual, inputs.places[None]))
        for layer, layer_cache, attention in zip(model.layers, cache, self.attentions, strict=True):
            between_layers()
            attn, mlp, epsilon = layer.self_attn, layer.mlp, layer.input_layernorm.variance_epsilon
            x = cuda.add_and_norm(residual, delta, layer.input_layernorm.weight, epsilon)
            shape = (len(x), -1, attention.key_size)
            q, k, v = attn.q_proj(x).view(shape), attn.k_proj(x).view(shape), attn.v_proj(x).view(shape)
            q_gain, k_gain = (attn.q_norm.weight, attn.k_norm.weight) if hasattr(attn, "q_norm") else (None, None)
            q = cuda.rotate_and_store(q, k, v, cos, sin, layer_cache, rows, q_gain, k_gain, epsilon)
            delta = attn.o_proj(cuda.attend(q, layer_cache, rows, attention).flatten(1))
            x = cuda.add_and_norm(residual, delta, layer.post_attention_layernorm.weight, epsilon)
            delta = mlp.down_proj(cuda.swiglu(mlp.gate_proj(x), mlp.up_proj(x)))
        return cuda.add_and_norm(residual, delta, model.norm.weight, model.norm.variance_epsilon)


def checked_triton_forward(stock: StockForward, layout: CacheLayout, rehearsal: Rehearsal, expected: Tensor) -> Forward:
    """Raises, with the reason, unless the kernels give what torch gave: `expected`."""
    device, dtype, distinct = layout.device, layout.dtype, dict.fromkeys(layout.attentions)
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (8, 0)
    if misfit := next((a for a in distinct if not cuda.supports(a, dtype, capability)), None):
        raise RuntimeError(f"they do not take {dtype} heads of size {misfit.key_size} on this GPU")
    if kernel := first_mismatch(distinct, dtype, device, layout.block_size):
        raise RuntimeError(f"{kernel} disagrees with its reference")
    forward: Forward = dataclasses.replace(stock, attention_for=triton_attention, adapter_kernel=cuda.add_adapters)
    if has_stock_layers(stock.model.module):
        forward = LlamaForward(stock.model, layout.attentions)
    if not agree(rehearsal.run(forward).flatten(0, 1), expected.flatten(0, 1), dtype):
        raise RuntimeError("the model's logits through them disagree with torch's")
    return forward
