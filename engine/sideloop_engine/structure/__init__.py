"""Replies that must follow a schema, a pattern or a grammar, and calls of tools."""
