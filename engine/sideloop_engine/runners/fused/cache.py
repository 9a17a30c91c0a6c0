"""Where each layer keeps what it remembers of a sequence."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from sideloop_kernels.cpu.attention import LayerCache
from sideloop_kernels.cpu.memory import lazy_floats
from sideloop_kernels.cpu.recurrent import DeltaHeads, convolution_floats

from ...families.bodies import Attention, DeltaNet, ShortConv
from ...families.spec import ModelSpec
from ...scheduling.memories import CacheNeeds
from ...scheduling.scheduler import SchedulerConfig

Array = NDArray[np.float32]


def delta_heads(net: DeltaNet) -> DeltaHeads:
    return DeltaHeads(net.key_heads, net.value_heads, net.key_size, net.value_size)


def _state_sizes(body: ShortConv | DeltaNet) -> list[int]:
    channels, _, width = body.taps.shape
    matrices = [body.value_heads * delta_heads(body).head_floats] if isinstance(body, DeltaNet) else []
    return [convolution_floats(channels, width), *matrices]


def _recurrent(spec: ModelSpec) -> list[ShortConv | DeltaNet]:
    return [*spec.find(ShortConv), *spec.find(DeltaNet)]


def _fits(attention: Attention, window: int) -> bool:
    return attention.window is not None and attention.window <= window


def cache_needs(spec: ModelSpec, context_length: int, dtype: str) -> CacheNeeds:
    window = max((a.window for a in spec.attentions if a.window and a.window < context_length), default=0)
    whole, windowed = (
        np.dtype(dtype).itemsize * sum(a.cached_values_per_token for a in spec.attentions if _fits(a, window) == wanted)
        for wanted in (False, True)
    )
    # A convolution of width 1 remembers nothing, but its kernel is still told of slots.
    return CacheNeeds(whole, window, windowed, sum(max(1, 4 * sum(_state_sizes(body))) for body in _recurrent(spec)))


class Cache:
    """Blocks and slots come first in each array, so that a short conversation touches one compact stretch of memory."""

    def __init__(self, spec: ModelSpec, limits: SchedulerConfig, dtype: str) -> None:
        self.layers: dict[str, LayerCache] = {}  # by the attention's name
        for windowed, count in ((False, limits.num_blocks), (True, limits.num_window_blocks)):
            own = [a for a in spec.attentions if _fits(a, limits.window) == windowed and not a.shares]
            columns = _columns(count, [a.cached_values_per_token * limits.block_size for a in own], dtype)
            for a, blocks in zip(own, columns, strict=True):
                self.layers[a.name] = LayerCache(blocks.reshape(count, a.kv_heads, 2, -1), windowed)
        sizes = {body: _state_sizes(body) for body in _recurrent(spec)}
        states = iter(_columns(limits.num_slots, [size for own in sizes.values() for size in own]))
        self.states = {body: [next(states) for _ in own] for body, own in sizes.items()}  # the convolution's first


def _columns(count: int, widths: list[int], dtype: str = "float32") -> list[Array]:
    return (
        np.hsplit(lazy_floats(count, sum(widths), huge_pages=True, dtype=dtype), np.cumsum(widths))[:-1]
        if widths
        else []
    )
