"""Triton kernels for NVIDIA GPUs. No launcher waits for the device, so a CUDA graph can capture any of them."""

from .attention import attend
from .lora import add_adapters
from .rotary import rotate_and_store, store
from .rowwise import add_and_norm, swiglu
from .tiling import supports

__all__ = ["add_adapters", "add_and_norm", "attend", "rotate_and_store", "store", "supports", "swiglu"]
