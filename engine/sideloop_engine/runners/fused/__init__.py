"""The `fused` runner: a `ModelSpec` on the CPU, with the whole step in one GIL-free call."""
