"""The phases of each kind of body."""

from __future__ import annotations

from dataclasses import asdict

import numpy as np

from sideloop_kernels.cpu.attention import attend
from sideloop_kernels.cpu.experts import Choices, combine, route, scatter
from sideloop_kernels.cpu.memory import lazy_floats
from sideloop_kernels.cpu.program import CHOICES
from sideloop_kernels.cpu.recurrent import convolve, delta_rule
from sideloop_kernels.cpu.rotary import rotate_and_store
from sideloop_kernels.cpu.rowwise import Addend, activate

from ...families.bodies import MLP, Attention, Body, Branch, DeltaNet, Experts, LayerInput, ShortConv, Sum
from ...families.layers import Rope
from ..packed.weights import slice_offsets
from .cache import Cache, delta_heads
from .layout import Array, Layout, slices_of
from .passes import MAX_PARTIALS, heads_of


class Bodies:
    """It needs what a step computes before its first block: each table's angles, and each layer's embeddings."""

    def __init__(
        self, layout: Layout, cache: Cache, residual: Array, angles: dict[Rope, Array], layer_inputs: list[Array]
    ) -> None:
        self._layout, self._cache, self._residual, self._angles, self._layer_inputs = (
            layout,
            cache,
            residual,
            angles,
            layer_inputs,
        )
        self._parameters, self._add = layout.weights.parameters, layout.phases.append

    def branch(self, branch: Branch, normed: Array, out: Array) -> None:
        """All but its first norm and the final sum."""
        self._body(branch.body, normed, out)
        if branch.norm_after:
            self._layout.norm(out, branch.norm_after, out)

    def _body(self, body: Body, x: Array, out: Array) -> None:
        if isinstance(body, Sum):
            return self._sum(body, x, out)
        if isinstance(body, Experts):
            return self._experts(body, x, out)
        projected, mixed = (
            self._layout.project(x, body.projections),
            self._layout.activations("mixed", body.output.inputs),
        )
        slices = slices_of(body.projections, projected)
        match body:
            case Attention():
                self._attention(body, projected, mixed)
            case MLP():
                self._add(activate(slices[0], slices[1], mixed, **asdict(body.activation)))
            case LayerInput():
                self._add(activate(slices[0], self._layer_inputs[body.index], mixed, **asdict(body.activation)))
            case ShortConv():
                taps, bias = self._parameters[body.taps][:, 0], self._parameters[body.bias] if body.bias else None
                self._add(convolve(slices[2], taps, bias, (slices[0], slices[1]), self._cache.states[body][0], mixed))
            case DeltaNet():
                self._delta_net(body, slices, mixed)
        self._layout.linear(mixed, (body.output,), out)

    def _attention(self, body: Attention, qkv: Array, out: Array) -> None:
        layout, heads, cache = self._layout, heads_of(body), self._cache.layers[body.shares or body.name]
        for norm, rows in zip(body.slice_norms, slices_of(body.projections, qkv), strict=False):
            layout.norm(rows, norm, rows)
        angles, gains = (
            self._angles[body.rope] if body.rope else qkv[:, :0],
            list(map(layout.weights.gain, body.head_norms)),
        )
        epsilon = body.head_norms[0].epsilon if body.head_norms else 0
        self._add(rotate_and_store(qkv, heads, angles, gains, epsilon, cache, body.query_growth))
        partials = layout.shared("partials", lazy_floats, MAX_PARTIALS, *heads.partial_shape)
        sinks = self._parameters[body.sinks] if body.sinks else None
        layout.phases += attend(
            qkv, heads, cache, body.scale, body.window, partials, out, softcap=body.softcap, sinks=sinks
        )

    def _delta_net(self, body: DeltaNet, slices: list[Array], out: Array) -> None:
        (recent, states), taps = self._cache.states[body], self._parameters[body.taps][:, 0]
        qkv, gain = self._layout.activations("convolved", len(taps)), self._layout.weights.gain(body.norm)
        rates, biases = np.exp(self._parameters[body.log_rates]), self._parameters[body.decay_biases]
        self._add(convolve(slices[0], taps, None, None, recent, qkv))
        self._add(
            delta_rule(qkv, tuple(slices[1:]), delta_heads(body), rates, biases, gain, body.norm.epsilon, states, out)
        )

    def _experts(self, body: Experts, x: Array, out: Array) -> None:
        layout, hidden, routed = self._layout, body.router.inputs, x
        if body.router_norm:
            layout.norm(self._residual, body.router_norm, routed := layout.activations("routed", hidden))
        scores, *gates = slices_of(body.routing, layout.project(routed, body.routing, "scores"))
        choices = layout.shared("choices", Choices.allocate, layout.rows, body.chosen, body.count)
        scales = self._parameters[body.scales] if body.scales else None
        layout.phases += route(scores, choices, renormalised=body.renormalised, scales=scales)

        stack, (first, second) = body.expert(0).projections, layout.weights.experts[body]
        widths = {"sorted": hidden, "projected": slice_offsets(stack)[-1], "mixed": body.size}
        rows, projected, mixed = (layout.activations(use, width, body.chosen) for use, width in widths.items())
        self._add(scatter(x, choices, rows))
        layout.multiply(rows, first, projected, CHOICES, choices.groups)
        gate, up = slices_of(stack, projected)
        self._add(activate(gate, up, mixed, CHOICES, **asdict(body.activation)))
        layout.multiply(mixed, second, rows, CHOICES, choices.groups)
        if body.shared:
            self._body(body.shared[0], x, out)
        self._add(combine(rows, choices, gates[0] if gates else None, out))

    def _sum(self, body: Sum, x: Array, out: Array) -> None:
        normed, term = (self._layout.shared(use, lazy_floats, *x.shape) for use in ("normed for a term", "term"))
        for index, branch in enumerate(body.branches):
            self._layout.norm(x, branch.norm, normed)
            self.branch(branch, normed, term if index else out)
            if index:
                self._layout.norm(out, None, out, Addend(term, branch.residual_scale))
