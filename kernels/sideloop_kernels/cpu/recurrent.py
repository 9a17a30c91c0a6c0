"""Layers that carry a state from token to token: short convolutions and the gated delta rule.

One layer's states are [slots, floats]. A run reads the slot that it starts from, and writes only the slots that the
pass's `saves` name, so a slot never changes once it is written. Tokens are taken one by one, so that a result does
not depend on where runs are cut.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .jit import Native, helper
from .pointers import Floats, address_of, as_floats, read
from .program import RUNS, ForwardPass, Phase, phase_arguments, stride_of
from .vectors import LANES, exp, lane_sum, load, multiply_add, padded, splat, store, times_sigmoid, whole_vectors

NO_SLOT = -1
_CHANNELS_PER_TASK = 512
_KEY_EPSILON = 1e-6


class Run(NamedTuple):
    """All of one sequence's rows in a pass."""

    first_row: int
    num_rows: int
    slot: int  # of the state before them. Without one, that is zero


class _Convolve(NamedTuple):
    x: Floats
    input_gates: Floats  # or none
    output_gates: Floats  # or none, for a SiLU instead
    stride: int  # of those three
    channels: int
    width: int
    taps: Floats  # [width + 1, channels], the last being the bias
    states: Floats  # each [width - 1, channels]: the latest inputs
    states_stride: int
    out: Floats
    out_stride: int


@Native
def convolve_kernel(arguments: int, forward: int, index: int, end_index: int, part: int, scratch: int) -> None:
    a, rows = read(_Convolve, arguments, 0), read(ForwardPass, forward, 0)
    run, kept = read(Run, rows.runs, index), a.width - 1

    def seen(row: int, channel: int) -> Any:
        if row < run.first_row:
            earlier = run.slot * a.states_stride + (row - run.first_row + kept) * a.channels + channel
            return splat(0.0) if run.slot == NO_SLOT else load(a.states + earlier)
        value = load(a.x + (row * a.stride + channel))
        return value * load(a.input_gates + (row * a.stride + channel)) if address_of(a.input_gates) else value

    for row in range(run.first_row, run.first_row + run.num_rows):
        for channel in range(part * _CHANNELS_PER_TASK, min((part + 1) * _CHANNELS_PER_TASK, a.channels), LANES):
            total = load(a.taps + (a.width * a.channels + channel))
            for tap in range(a.width):
                value = seen(row - kept + tap, channel)
                total = multiply_add(value, load(a.taps + (tap * a.channels + channel)), total)
                if tap > 0 and rows.saves[row] != NO_SLOT:
                    store(a.states + (rows.saves[row] * a.states_stride + (tap - 1) * a.channels + channel), value)
            if address_of(a.output_gates):
                total = total * load(a.output_gates + (row * a.stride + channel))
            else:
                total = times_sigmoid(total, total)
            store(a.out + (row * a.out_stride + channel), total)


def convolution_floats(channels: int, width: int) -> int:
    """The size of a state."""
    return (width - 1) * whole_vectors(channels)


def convolve(
    x: NDArray[np.float32],
    weight: NDArray[np.float32],
    bias: NDArray[np.float32] | None,
    gates: tuple[NDArray[np.float32], NDArray[np.float32]] | None,
    states: NDArray[np.float32],
    out: NDArray[np.float32],
) -> Phase:
    """out = silu(conv(x)), or conv(x * gates[0]) * gates[1]. `weight` is [channels, width], and gates lie beside x."""
    channels, width = weight.shape
    taps = np.zeros((width + 1, whole_vectors(channels)), np.float32)
    taps[:width, :channels], taps[width, :channels] = weight.T, 0 if bias is None else bias
    arguments = phase_arguments(
        _Convolve,
        x=x,
        input_gates=gates[0] if gates else 0,
        output_gates=gates[1] if gates else 0,
        stride=stride_of(x),
        channels=taps.shape[1],
        width=width,
        taps=taps,
        states=states,
        states_stride=stride_of(states),
        out=out,
        out_stride=stride_of(out),
    )
    return Phase(convolve_kernel, arguments, RUNS, 1, -(-channels // _CHANNELS_PER_TASK), remembers=True)


@dataclass(frozen=True)
class DeltaHeads:
    key_count: int
    value_count: int
    key_size: int
    value_size: int

    @property
    def head_floats(self) -> int:
        """Of one value head's state, which is [vectors of values, keys, lanes]."""
        return whole_vectors(self.key_size) * whole_vectors(self.value_size)


class _Delta(NamedTuple):
    qkv: Floats
    qkv_stride: int
    output_gates: Floats
    strengths: Floats
    decays: Floats
    gates_stride: int  # of those three
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    rates: Floats  # [value_heads]
    decay_biases: Floats  # [value_heads]
    gain: Floats
    epsilon: float
    states: Floats
    states_stride: int
    out: Floats
    out_stride: int


@helper
def _unit(x: Floats, size: int, scale: float, out: Floats) -> None:
    """out = x * scale / |x|. The padding of `out` is zero, and stays so."""
    for i in range(size):
        out[i] = x[i]
    squares = splat(0.0)
    for i in range(0, size, LANES):
        squares = multiply_add(load(out + i), load(out + i), squares)
    factor = splat(scale / math.sqrt(lane_sum(squares) + _KEY_EPSILON))
    for i in range(0, size, LANES):
        store(out + i, load(out + i) * factor)


@helper
def _update(
    old: Floats, new: Floats, query: Floats, key: Floats, size: int, value: Any, decay: Any, strength: Any
) -> Any:
    """One token, for one vector of values. Each sum is kept in four parts, since one would wait on itself."""
    s0 = s1 = s2 = s3 = splat(0.0)
    for i in range(0, size, 4):
        s0 = multiply_add(load(old + i * LANES), splat(key[i]), s0)
        s1 = multiply_add(load(old + (i + 1) * LANES), splat(key[i + 1]), s1)
        s2 = multiply_add(load(old + (i + 2) * LANES), splat(key[i + 2]), s2)
        s3 = multiply_add(load(old + (i + 3) * LANES), splat(key[i + 3]), s3)
    change = (value - ((s0 + s1) + (s2 + s3)) * decay) * strength

    def renewed(i: int, total: Any) -> Any:
        state = multiply_add(splat(key[i]), change, load(old + i * LANES) * decay)
        store(new + i * LANES, state)
        return multiply_add(state, splat(query[i]), total)

    s0 = s1 = s2 = s3 = splat(0.0)
    for i in range(0, size, 4):
        s0, s1, s2, s3 = renewed(i, s0), renewed(i + 1, s1), renewed(i + 2, s2), renewed(i + 3, s3)
    return (s0 + s1) + (s2 + s3)


@Native
def delta_kernel(arguments: int, forward: int, index: int, end_index: int, head: int, scratch: int) -> None:
    a, rows = read(_Delta, arguments, 0), read(ForwardPass, forward, 0)
    run, keys, values = read(Run, rows.runs, index), padded(a.key_size), padded(a.value_size)
    query = as_floats(scratch)
    key = query + keys
    result = key + keys
    unsaved = result + values  # the state after a row that has no slot
    for i in range(0, 2 * keys + (values + keys * values if run.slot == NO_SLOT else 0), LANES):
        store(query + i, splat(0.0))
    own_states, key_head = a.states + head * keys * values, head // (a.value_heads // a.key_heads)
    state = unsaved if run.slot == NO_SLOT else own_states + run.slot * a.states_stride
    for row in range(run.first_row, run.first_row + run.num_rows):
        qkv, gate = a.qkv + row * a.qkv_stride, row * a.gates_stride
        _unit(qkv + key_head * a.key_size, a.key_size, 1 / math.sqrt(a.key_size), query)
        _unit(qkv + (a.key_heads + key_head) * a.key_size, a.key_size, 1.0, key)
        value = qkv + (2 * a.key_heads * a.key_size + head * a.value_size)
        step = np.float64(a.decays[gate + head] + a.decay_biases[head])
        softplus = max(step, 0.0) + math.log1p(math.exp(-abs(step)))
        decay, strength = (
            exp(splat(-a.rates[head] * softplus)),
            times_sigmoid(splat(1.0), splat(a.strengths[gate + head])),
        )
        target = unsaved if rows.saves[row] == NO_SLOT else own_states + rows.saves[row] * a.states_stride
        for i in range(0, values, LANES):
            store(
                result + i,
                _update(state + i * keys, target + i * keys, query, key, keys, load(value + i), decay, strength),
            )
        state = target

        for i in range(a.value_size, values):  # these lanes have read the next head's values
            result[i] = 0
        squares = splat(0.0)
        for i in range(0, values, LANES):
            squares = multiply_add(load(result + i), load(result + i), squares)
        scale = splat(1 / math.sqrt(lane_sum(squares) / a.value_size + a.epsilon))
        for i in range(0, values, LANES):
            opening = load(a.output_gates + (gate + head * a.value_size + i))
            store(result + i, load(result + i) * scale * load(a.gain + i) * times_sigmoid(opening, opening))
        for i in range(a.value_size):
            a.out[row * a.out_stride + head * a.value_size + i] = result[i]


def delta_rule(
    qkv: NDArray[np.float32],
    gates: tuple[NDArray[np.float32], ...],
    heads: DeltaHeads,
    rates: NDArray[np.float32],
    decay_biases: NDArray[np.float32],
    gain: NDArray[np.float32],
    epsilon: float,
    states: NDArray[np.float32],
    out: NDArray[np.float32],
) -> Phase:
    """out = rms_norm(`reference.delta_rule`) * gain * silu(output gates), for each head.

    `gates` lie side by side: the output gates, and then what each head's strength and decay are made from.
    """
    output_gates, strengths, decays = gates
    arguments = phase_arguments(
        _Delta,
        qkv=qkv,
        qkv_stride=stride_of(qkv),
        output_gates=output_gates,
        strengths=strengths,
        decays=decays,
        gates_stride=stride_of(decays),
        key_heads=heads.key_count,
        value_heads=heads.value_count,
        key_size=heads.key_size,
        value_size=heads.value_size,
        rates=rates,
        decay_biases=decay_biases,
        gain=np.pad(gain, (0, whole_vectors(len(gain)) - len(gain))),
        epsilon=epsilon,
        states=states,
        states_stride=stride_of(states),
        out=out,
        out_stride=stride_of(out),
    )
    scratch = 2 * whole_vectors(heads.key_size) + whole_vectors(heads.value_size) + heads.head_floats
    return Phase(delta_kernel, arguments, RUNS, 1, heads.value_count, scratch, remembers=True)
