"""Replies and chats in a terminal. Only `text` and `settings` import neither rich nor prompt_toolkit."""
