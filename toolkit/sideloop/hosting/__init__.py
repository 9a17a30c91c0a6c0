"""What a server around a handle needs: whom to answer, whose prefixes to keep apart, and when to hang up."""

from .access import Access, RefusedError
from .asgi import Guard
from .caller import Caller
from .timeouts import TimedProtocol, TimedReader

__all__ = ["Access", "Caller", "Guard", "RefusedError", "TimedProtocol", "TimedReader"]
