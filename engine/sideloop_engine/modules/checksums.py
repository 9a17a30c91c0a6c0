"""Checksums of every byte of the user's tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..system import digests
from .mps import one_thread_at_a_time

_WORDS_PER_SUM = 256


def checksums(tensors: Mapping[str, Tensor]) -> dict[str, object]:
    """By name. Each device computes its own, so this takes about as long as a step that decodes one token."""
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
    """Of tensors of bytes. Each stretch of words is summed and weighted by its place, so rows that swap places show."""
    totals = []
    for content in contents:
        whole = len(content) - len(content) % (4 * _WORDS_PER_SUM)
        words = (content.clone() if content.storage_offset() % 4 else content)[:whole].view(torch.int32)
        sums = torch.cat([words.view(-1, _WORDS_PER_SUM).sum(1, dtype=torch.int32), content[whole:].int()])
        odd_numbers = torch.arange(1, 2 * len(sums) + 1, 2, dtype=torch.int64, device=content.device)
        totals.append((sums * odd_numbers).sum())
    return torch.stack(totals).tolist()


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def _digests(contents: Sequence[Tensor]) -> list[bytes]:
    # Unlike `Tensor.numpy`, DLPack leaves the user's tensors free to be resized.
    return digests.of_buffers([np.from_dlpack(content).data for content in contents])
