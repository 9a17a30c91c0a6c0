"""Paged attention and sampling in plain torch, for any device."""
