"""OpenAI's Responses protocol."""

from .routes import add_routes

__all__ = ["add_routes"]
