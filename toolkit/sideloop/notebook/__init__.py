"""Views for Jupyter: a chat widget, and replies side by side."""

from ._chat import ChatWidget
from ._compare import Comparison, compare

__all__ = ["ChatWidget", "Comparison", "compare"]
