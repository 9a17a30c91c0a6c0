"""Bookkeeping for blocks of keys and values, and likewise for slots of state. No tensors here: each is a number."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence


class BlockPool:
    """Each block is in use (it has references), cached (unreferenced, but findable by hash), or blank."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._references: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # next to evict first
        self._blank: list[int] = []
        self._num_touched = 0  # blocks from here on are blank too, and have cost no memory yet
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_used(self) -> int:
        return len(self._references)

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._references)

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash in self._block_by_hash

    def allocate(self) -> int:
        """Take a block to write to. The caller has checked `num_free`."""
        if self._blank:
            block = self._blank.pop()
        elif self._num_touched < self.num_blocks:
            block = self._num_touched
            self._num_touched += 1
        else:
            block, _ = self._cached.popitem(last=False)
            del self._block_by_hash[self._hash_by_block.pop(block)]
        self._references[block] = 1
        return block

    def share(self, block_hash: bytes) -> int:
        """Take a reference to the full block with this hash. The caller has checked that there is one."""
        block = self._block_by_hash[block_hash]
        self._cached.pop(block, None)
        self._references[block] = self._references.get(block, 0) + 1
        return block

    def release(self, blocks: Sequence[int], *, expendable: bool = False) -> None:
        """`expendable` ones are the first to be evicted."""
        # Last block first: a prefix is useless without its start, so the start must be evicted last.
        for block in reversed(blocks):
            self._references[block] -= 1
            if not self._references[block]:
                del self._references[block]
                if block in self._hash_by_block:
                    self._cached[block] = None
                    self._cached.move_to_end(block, last=not expendable)
                else:
                    self._blank.append(block)

    def publish(self, block: int, block_hash: bytes) -> None:
        """Offer a full, computed block for sharing."""
        if self._block_by_hash.setdefault(block_hash, block) == block:
            self._hash_by_block[block] = block_hash

    def withdraw_all(self) -> None:
        self._blank += self._cached
        for record in (self._cached, self._block_by_hash, self._hash_by_block):
            record.clear()

    def withdraw(self, block_hash: bytes) -> None:
        """Stop offering the block with this hash, if there is one."""
        if (block := self._block_by_hash.pop(block_hash, None)) is not None:
            del self._hash_by_block[block]
            if block not in self._references:
                del self._cached[block]
                self._blank.append(block)
