"""Checksums of every byte of the user's tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..system import digests
from .mps import one_thread_at_a_time

_WORDS_AT_ONCE = 2**22  # which bounds the memory that a check takes on a GPU
_MIXER = 0x2545F491  # any odd number with well-spread bits


def checksums(tensors: Mapping[str, Tensor]) -> dict[str, object]:
    """By name. Each device computes its own, so the weights never cross to the host."""
    by_device: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
    for tensor in tensors.values():
        by_device[tensor.device][id(tensor)] = tensor  # a tied pair is read once
    by_id: dict[int, object] = {}
    for device, own in by_device.items():
        with one_thread_at_a_time(device):
            contents = list(map(_bytes_of, own.values()))
            found = _digests(contents) if device.type == "cpu" else sums_on_device(contents)
        by_id.update(zip(own, found, strict=True))
    return {name: by_id[id(tensor)] for name, tensor in tensors.items()}


def portable_digests(tensors: Mapping[str, Tensor], check_cancelled: Callable[[], None]) -> dict[str, str]:
    """By name, and the same on any device. Batch checkpoints depend on them."""
    found = {}
    for name, tensor in tensors.items():
        check_cancelled()
        with one_thread_at_a_time(tensor.device):
            (digest,) = _digests([_bytes_of(tensor).cpu()])
        found[name] = f"{tensor.dtype} {tuple(tensor.shape)} {digest.hex()}"
    return found


def sums_on_device(contents: Sequence[Tensor]) -> list[int]:
    """Of tensors of bytes. Each word is first mixed with its place, or swaps and flipped signs would cancel."""
    device, longest = contents[0].device, min(_WORDS_AT_ONCE, max(map(len, contents)))
    odd_numbers = torch.arange(1, 2 * longest + 1, 2, dtype=torch.int32, device=device) * _MIXER
    totals = []
    for content in contents:
        is_whole_words = content.storage_offset() % 4 == 0 and len(content) % 4 == 0
        total = torch.zeros((), dtype=torch.int32, device=device)
        for words in (content.view(torch.int32) if is_whole_words else content).split(_WORDS_AT_ONCE):
            mixed = words * odd_numbers[: len(words)]
            mixed ^= mixed >> 15
            total = total * _MIXER + mixed.sum(dtype=torch.int32)
        totals.append(total)
    return torch.stack(totals).tolist()


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def _digests(contents: Sequence[Tensor]) -> list[bytes]:
    # Unlike `Tensor.numpy`, DLPack leaves the user's tensors free to be resized.
    return digests.of_buffers([np.from_dlpack(content).data for content in contents])
