"""Anthropic's Messages protocol."""

from .routes import add_routes

__all__ = ["add_routes"]
