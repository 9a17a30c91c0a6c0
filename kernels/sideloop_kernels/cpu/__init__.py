"""Numba kernels, and the thread team that runs a whole program of them in one GIL-free call.

Nothing here uses fast-math, and every sum has one fixed order. A row's result therefore does not depend on
the other rows, on how the work was cut into tasks, or on the thread that did it.
"""
