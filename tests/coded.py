"""Random codes in every form that a file or `quantization` can give."""

import numpy as np

from sideloop_engine.checkpoints.gguf.blocks import BLOCK_TYPES
from sideloop_kernels.cpu.codings import INT8, Coded, Coding

CODINGS = {name: kind.coding for name, kind in BLOCK_TYPES.items()} | {
    "int8": INT8,
    "int4's head": Coding(range(64), 256, offset="float16", multipliers=range(64)),
    "gptq": Coding(range(-8, 8), 128, "float16", "zero"),
    "8 bits with zeros": Coding(range(-128, 128), 64, "float32", "zero"),
}


def random_coded(coding, rows, depth):
    rng, spans = np.random.default_rng(0), (rows, depth // coding.span)

    def places(values, count):
        return rng.integers(0, len(values), (rows, count), np.uint8)

    size = 1 / max(map(abs, coding.values)) / max(map(abs, coding.multipliers or [1]))
    floats = (size * rng.normal(size=spans)).astype(np.float32)
    fields = {
        "float32": floats,
        "float16": floats.astype(np.float16),
        "bfloat16": (floats.view(np.uint32) >> 16).astype(np.uint16),
        "exponent": rng.integers(120, 127, spans, np.uint8),
        "zero": rng.integers(-8, 8, spans, np.int8),
    }
    offsets = fields[coding.offset][::-1].copy() if coding.offset else None
    multipliers = [
        places(coding.multipliers, depth // coding.group)
        for _ in range(bool(coding.multipliers) * (1 + bool(coding.offset)))
    ]
    return Coded(coding, places(coding.values, depth), fields[coding.scale], offsets, *multipliers)
