"""The runner for NVIDIA GPUs: a step that is built from the model's spec, on Triton kernels and cuBLAS."""
