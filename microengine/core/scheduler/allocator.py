"""Counts the references to each block, and keeps unused blocks that have a key."""

from collections import OrderedDict


class BlockAllocator:
    """Allocates KV blocks, or snapshots. A keyed one stays cached until it is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._ref_counts: list[int] = []  # of each block that has ever been used
        self._freed: list[int] = []  # unused, and holding nothing of value
        self._evictable: OrderedDict[int, None] = OrderedDict()  # unused but keyed, oldest first

    @property
    def num_free(self) -> int:
        untouched = self.size - len(self._ref_counts)
        return untouched + len(self._freed) + len(self._evictable)

    def is_used(self, block: int) -> bool:
        return self._ref_counts[block] > 0

    def take(self) -> int:
        """Returns a freed block, else an untouched one, else the least recently used."""
        if self._freed:
            block = self._freed.pop()
        elif len(self._ref_counts) < self.size:
            block = len(self._ref_counts)
            self._ref_counts.append(0)
        else:
            block, _ = self._evictable.popitem(last=False)
            del self.block_of[self._key_of.pop(block)]
        self._ref_counts[block] = 1
        return block

    def share(self, block: int) -> None:
        """Adds a reference to a block that was found by its key."""
        self._evictable.pop(block, None)
        self._ref_counts[block] += 1

    def publish(self, block: int, key: bytes) -> None:
        """Lets others find a block, unless another already has this key."""
        if key not in self.block_of:
            self.block_of[key] = block
            self._key_of[block] = key

    def release(self, block: int) -> None:
        self._ref_counts[block] -= 1
        if self._ref_counts[block] > 0:
            return
        if block in self._key_of:
            self._evictable[block] = None
        else:
            self._freed.append(block)

    def forget(self, key: bytes) -> None:
        """Frees the block that has this key, if there is one and no one uses it."""
        block = self.block_of.get(key)
        if block is not None and not self.is_used(block):
            del self._evictable[block], self._key_of[block], self.block_of[key]
            self._freed.append(block)
