"""The tower of SmolVLM and Idefics3 on our own CPU kernels."""
