"""AWQ and GPTQ, which store a layer as [inputs, outputs]."""

from __future__ import annotations

import numpy as np

from ...errors import LoadError
from ..tensors import Readable
from .integers import groups_of, integer_matrix
from .stored import Array, Stored, read_array, unpack_codes

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of each of eight outputs, within their word


def transposed_matrix(stored: Stored, layer: str) -> Readable:
    """AWQ packs eight outputs in a word, and GPTQ several inputs."""
    is_awq, scales = stored.settings["quant_method"] == "awq", stored.take(f"{layer}.scales")
    (count, outputs), zeros = scales.shape, stored.take(f"{layer}.qzeros")
    bits = 8 if zeros.shape == (count, outputs // 4) else 4
    weights = stored.take(f"{layer}.qweight")
    inputs = weights.shape[0] * (1 if is_awq else 32 // bits)
    if zeros.shape != (count, outputs * bits // 32) or weights.shape[1] != outputs // (8 if is_awq else 1):
        raise LoadError(f"The qweight, qzeros and scales of {layer} in {scales.origin} do not fit together.")
    words = stored.once(lambda: read_array(weights))

    def by_output(packed: Array) -> Array:
        fields = unpack_codes(packed, bits)
        return (fields.reshape(len(fields), -1, 8)[..., _AWQ_PLACES].reshape(fields.shape) if is_awq else fields).T

    def codes(rows: range) -> Array:
        if is_awq:
            return by_output(words()[:, rows.start // 8 : -(-rows.stop // 8)])[rows.start % 8 :][: len(rows)]
        return unpack_codes(words()[:, rows.start : rows.stop].T, bits)

    # GPTQ's first format stores each zero less one, and its writers subtract that from whole words.
    is_lowered = not is_awq and "gptq_v2" not in map(stored.settings.get, ("checkpoint_format", "format"))
    ones = np.uint32(is_lowered * (0x11111111 if bits == 4 else 0x01010101))
    return integer_matrix(
        scales,
        (outputs, inputs),
        bits,
        groups_of(stored, f"{layer}.g_idx", inputs, count),
        codes,
        stored.once(lambda: read_array(scales).T),
        stored.once(lambda: by_output(read_array(zeros).view(np.uint32) + ones)),
    )
