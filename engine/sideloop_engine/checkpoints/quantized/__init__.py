"""Quantized safetensors checkpoints, in which several tensors make up each matrix."""
