"""The `fused` runner: the Llama family on CPU, with the whole step in one GIL-free call."""

from .architecture import describe_architecture
from .runner import FusedRunner
from .weights import read_weights

__all__ = ["FusedRunner", "describe_architecture", "read_weights"]
