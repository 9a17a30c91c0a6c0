"""Pipeline parallelism: each stage is a worker process with some of the layers.

The driver, which is the user's process, holds the engine and no weights. It sends each plan to every stage over a
socket of its own. The stages pass activations down the line, and the last one samples.
"""
