"""A server for OpenAI's and Anthropic's clients, on a handle that its owner may go on using."""

from .app import create_app, serve
from .background import Server, start

__all__ = ["Server", "create_app", "serve", "start"]
