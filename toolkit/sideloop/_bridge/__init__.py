"""Threads and waits: how any caller reaches the engine's thread."""
