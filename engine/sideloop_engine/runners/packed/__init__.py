"""What `fused` and `cuda` share: admitting a source by its spec, and packing its weights for kernels."""
