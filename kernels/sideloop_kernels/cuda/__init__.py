"""Triton kernels for NVIDIA GPUs. No launcher waits for the device, so a CUDA graph can capture any of them."""

from .attention import attend
from .experts import combine, route
from .lora import add_adapters
from .products import multiply
from .rotary import rotate_and_store, store
from .rowwise import add_and_norm, swiglu
from .tiling import supports
from .unpacking import look_up

__all__ = [
    "add_adapters",
    "add_and_norm",
    "attend",
    "combine",
    "look_up",
    "multiply",
    "rotate_and_store",
    "route",
    "store",
    "supports",
    "swiglu",
]
