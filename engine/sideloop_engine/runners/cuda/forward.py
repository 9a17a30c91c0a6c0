"""A spec's forward pass, as launches. The residual stream is float32, and other activations have the model's type."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor

from sideloop_kernels import cuda
from sideloop_kernels.cuda.experts import Choices
from sideloop_kernels.cuda.matrix import DeviceMatrix
from sideloop_kernels.paging import AttentionLayer

from ...families.bodies import MLP, Attention, Body, Branch, Experts, LayerInput, Sum
from ...families.layers import Norm, Rope, Stack
from ...families.spec import LayerEmbeddings, ModelSpec
from ...protocol.plan import ImageSpan
from ..eager.context import between_layers
from ..packed.adapters import first_slots
from ..packed.weights import Pieces, slice_offsets
from ..paged.adapters import AdapterStep
from ..paged.packing import Inputs
from ..paged.stock import Outputs
from .weights import DeviceWeights

Images = Sequence[tuple[int, ImageSpan]]  # each with its chunk's first row
Visit = Callable[[int, Tensor], None]  # is shown a block's number and its output, which it may change


def layer_of(body: Attention) -> AttentionLayer:
    size = body.head_size
    return AttentionLayer(body.heads, body.kv_heads, size, size, body.scale, body.window, softcap=body.softcap)


def cached_attentions(spec: ModelSpec) -> list[Attention]:
    return [attention for attention in spec.attentions if not attention.shares]


class Model:
    """`kernels` is that package, or something that stands in for it."""

    def __init__(self, spec: ModelSpec, weights: DeviceWeights, kernels: Any = cuda) -> None:
        self.spec, self.weights, self.kernels = spec, weights, kernels
        self.slots, self.ropes = first_slots(spec), spec.ropes
        self.caches = {attention.name: index for index, attention in enumerate(cached_attentions(spec))}

    def __call__(
        self, inputs: Inputs, cache: Sequence[Tensor], images: Images = (), visit: Visit | None = None
    ) -> Outputs:
        hidden = _Pass(self, inputs, cache).run(images, visit)
        return Outputs(self._head(hidden[inputs.wanted]), hidden)

    def unembed(self, states: Tensor) -> Tensor:
        """The logits of the last block's outputs."""
        return self._head(self.norm(states, self.spec.final_norm))

    def _head(self, hidden: Tensor) -> Tensor:
        spec = self.spec
        (logits,) = self.project(hidden, (spec.head,), self.weights.packed.matrices[spec.head,])
        if spec.logit_cap:
            return logits.mul_(spec.logit_scale / spec.logit_cap).tanh_().mul_(spec.logit_cap)
        return logits if spec.logit_scale == 1 else logits.mul_(spec.logit_scale)

    def norm(
        self,
        x: Tensor,
        norm: Norm | None,
        delta: Tensor | None = None,
        scale: float = 1.0,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """First `x += scale * delta`."""
        gain, epsilon = (self.weights.gains[norm], norm.epsilon) if norm else (None, 0.0)
        normed: Tensor = self.kernels.add_and_norm(x, delta, gain, epsilon, scale, dtype or self.weights.dtype)
        return normed

    def project(
        self, x: Tensor, stack: Stack, pieces: Pieces[DeviceMatrix], choices: Choices | None = None
    ) -> list[Tensor]:
        """A product for each piece, and so usually one. Returns each slice's outputs."""
        offsets, start = slice_offsets(stack), 0
        output = x.new_empty(len(choices.experts if choices else x), offsets[-1])
        for matrix in pieces:
            width = matrix.width // (choices.count if choices else 1)
            self.kernels.multiply(output[:, start : start + width], x, matrix, choices)
            start += width
        sizes = [size for linear in stack for size in linear.slices]
        return [output[:, offset : offset + size] for offset, size in zip(offsets, sizes, strict=False)]


class _Pass:
    def __init__(self, model: Model, inputs: Inputs, cache: Sequence[Tensor]) -> None:
        self._model, self._inputs, self._cache = model, inputs, cache
        self._weights, self._kernels = model.weights, model.kernels
        self._adapters = AdapterStep(inputs, model.kernels.add_adapters) if inputs.adapted else None

    def run(self, images: Images, visit: Visit | None) -> Tensor:
        """The final hidden states."""
        model, spec = self._model, self._model.spec
        self._angles = {rope: self._cos_and_sin(rope, images) for rope in model.ropes}
        self._residual = residual = self._embed(images)
        self._layer_inputs = self._embed_for_layers(spec.layer_embeddings) if spec.layer_embeddings else []
        delta, scale = None, 1.0  # each norm first adds the branch before it
        for layer, block in enumerate(spec.blocks):
            between_layers()
            for branch in block.branches:
                delta = self._branch(branch, model.norm(residual, branch.norm, delta, scale))
                scale = branch.residual_scale
            if delta is not None and (block.scale or visit):
                # The next norm then adds zeros, and so is still the compiled kernel that was checked.
                residual.add_(delta, alpha=scale)
                delta = delta.zero_()
                if block.scale:
                    residual *= self._weights.parameters[block.scale]
                if visit:
                    visit(layer, residual)
        return model.norm(residual, spec.final_norm, delta, scale)

    def _embed(self, images: Images) -> Tensor:
        spec = self._model.spec
        table = self._weights.packed.matrices[spec.embedding,][0]
        embedded: Tensor = self._kernels.look_up(table, self._inputs.tokens, spec.embedding_scale)
        for first_row, span in images:
            for row, given in span.embeddings:
                scaled = torch.from_numpy(given) * (spec.embedding_scale if spec.scales_images else 1)
                embedded[first_row + row :][: len(given)] = scaled
        return embedded

    def _embed_for_layers(self, spec: LayerEmbeddings) -> Sequence[Tensor]:
        table, size = self._weights.packed.matrices[spec.table,][0], spec.norm.size
        looked_up = self._kernels.look_up(table, self._inputs.tokens, spec.table_scale)
        projected = torch.stack(self._linear(self._residual.to(self._weights.dtype), (spec.projection,)), 1)
        normed = self._model.norm((projected * spec.projection_scale).view(-1, size), spec.norm)
        summed: Tensor = (normed.view_as(projected) + looked_up.view_as(projected)) * spec.scale
        return summed.unbind(1)

    def _cos_and_sin(self, rope: Rope, images: Images) -> tuple[Tensor, Tensor]:
        frequencies, (_, scale) = self._weights.frequencies[rope], self._weights.packed.rope_tables[rope]
        angles = self._inputs.rope_positions[:, None] * frequencies
        for first_row, span in images:
            if span.rope_positions:
                by_frequency = torch.tensor(span.rope_positions, device=angles.device)[:, [*span.axes] * 2]
                angles[first_row:][: len(by_frequency)] = by_frequency * frequencies
        cos, sin = angles.cos(), angles.sin()
        return (cos, sin) if scale == 1 else (cos * scale, sin * scale)

    def _linear(self, x: Tensor, stack: Stack) -> list[Tensor]:
        slices = self._model.project(x, stack, self._weights.packed.matrices[stack])
        if self._adapters:
            for slot, output in enumerate(slices, self._model.slots[stack[0].name]):
                self._adapters.add_in_place(slot, x, output)
        return slices

    def _branch(self, branch: Branch, normed: Tensor) -> Tensor:
        """All but its first norm and the final sum."""
        result = self._body(branch.body, normed)
        return self._model.norm(result, branch.norm_after, dtype=torch.float32) if branch.norm_after else result

    def _body(self, body: Body, x: Tensor) -> Tensor:
        if isinstance(body, Sum):
            terms = [
                self._branch(b, self._model.norm(self._residual, b.norm)) * b.residual_scale for b in body.branches
            ]
            return sum(terms[1:], terms[0])
        if isinstance(body, Experts):
            return self._experts(body, x)
        slices = self._linear(x, body.projections)
        if isinstance(body, Attention):
            mixed = self._attention(body, slices)
        else:
            assert isinstance(body, MLP | LayerInput)
            up = self._layer_inputs[body.index] if isinstance(body, LayerInput) else slices[1]
            mixed = self._kernels.swiglu(slices[0], up, *astuple(body.activation))
        return self._linear(mixed, (body.output,))[0]

    def _attention(self, body: Attention, slices: list[Tensor]) -> Tensor:
        model, rows, norms = self._model, self._inputs.rows, body.head_norms
        slices[: len(body.slice_norms)] = map(model.norm, slices, body.slice_norms)
        heads = [part.unflatten(1, (-1, body.head_size)) for part in slices]
        heads += [heads[0][:, :0] if body.shares else heads[-1]] * (3 - len(heads))
        for index in range(2 if body.rope else 0, len(norms)):  # the rotation norms the queries and the keys itself
            heads[index] = model.norm(heads[index].flatten(0, 1), norms[index]).view(heads[index].shape)
        (queries, keys, values), cache = heads, self._cache[model.caches[body.shares or body.name]]
        if body.rope:
            gains = [*(self._weights.gains[norm] for norm in norms), None, None][:2]
            queries = self._kernels.rotate_and_store(
                queries, keys, values, *self._angles[body.rope], cache, rows, *gains, norms[0].epsilon if norms else 0.0
            )
        elif not body.shares:
            self._kernels.store(keys, values, cache, rows)
        if body.query_growth:
            rate, period = body.query_growth
            queries *= (1 + rate * (rows.positions // period).float().log1p())[:, None, None]
        sinks = self._weights.parameters[body.sinks] if body.sinks else None
        attended: Tensor = self._kernels.attend(queries, cache, rows, layer_of(body), sinks)
        return attended.flatten(1)

    def _experts(self, body: Experts, x: Tensor) -> Tensor:
        model, kernels, expert = self._model, self._kernels, body.expert(0)
        (scores,) = self._linear(model.norm(self._residual, body.router_norm) if body.router_norm else x, body.routing)
        scales = self._weights.parameters[body.scales] if body.scales else None
        choices = kernels.route(scores, body.chosen, body.renormalised, scales)
        first, second = self._weights.packed.experts[body]
        mixed = kernels.swiglu(*model.project(x, expert.projections, first, choices), *astuple(body.activation))
        combined: Tensor = kernels.combine(model.project(mixed, (expert.output,), second, choices)[0], choices)
        return combined
