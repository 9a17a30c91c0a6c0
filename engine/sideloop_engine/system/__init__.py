"""The machine's limits, and signalling between threads."""
