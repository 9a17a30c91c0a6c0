"""An OpenAI-compatible server on a handle that its owner may go on using."""

from .app import create_app, serve

__all__ = ["create_app", "serve"]
