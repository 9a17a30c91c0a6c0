"""CPython's own SimpleQueue. Unlike gevent's, it is re-entrant and works across threads."""

try:
    from _queue import SimpleQueue
except ImportError:  # this is the same class, unless gevent has patched it
    from queue import SimpleQueue

__all__ = ["SimpleQueue"]
