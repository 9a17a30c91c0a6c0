"""Compute kernels: `cpu` holds the Numba ones, and `reference` a plain torch version of each."""
