"""Keeps parts of the prefix cache from being evicted while they travel."""

import threading
from collections import Counter
from collections.abc import Collection

from ..core.scheduler.allocator import BlockAllocator
from ..core.scheduler.blocks import BlockPool
from ..hybrid_cache.snapshots import SnapshotPool
from ..hybrid_cache.windows import WindowedPool
from .messages import BlockKind

Part = tuple[BlockKind, int]  # with the index of the block whose key it has


class PinnedBlocks:
    """The blocks of all that a prompt needs in order to go on from the end of some blocks."""

    def __init__(self) -> None:
        self.keys: list[bytes] = []  # of those blocks
        self.cache_epoch: int | None = None
        self.blocks: dict[Part, int] = {}  # empty unless they are pinned
        self.missing: list[Part] = []  # the parts that were not cached, and have new blocks
        self.lock = threading.Lock()  # held while its blocks are copied beside the steps


class BlockPinner:
    """Only the thread of the steps may change it."""

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self.allocators: dict[BlockKind, BlockAllocator] = {"blocks": pool.blocks}
        self._sizes: dict[BlockKind, int] = {"blocks": pool.num_blocks}
        self._num_pinned: Counter[BlockKind] = Counter()
        if isinstance(pool, WindowedPool):
            self.allocators["windows"] = pool.window_blocks
            self._sizes["windows"] = pool.all_quotas
        if isinstance(pool, SnapshotPool):
            self.allocators["states"] = pool.snapshots
            self._sizes["states"] = pool.snapshots.size

    def within_budget(self, num_blocks: int) -> bool:
        """Pins may take half of each allocator. One that is alone may take more."""
        if not self._num_pinned.total():
            return True
        return all(
            self._num_pinned[kind] + len(self.indices(kind, num_blocks)) <= size // 2
            for kind, size in self._sizes.items()
        )

    def fits(self, keys: list[bytes], spare: int) -> bool:
        """Returns whether `pin` would leave this many blocks free."""
        for kind, allocator in self.allocators.items():
            indices = self.indices(kind, len(keys))
            cached = [allocator.block_of[keys[i]] for i in indices if keys[i] in allocator.block_of]
            needed = len(indices) - sum(map(allocator.is_used, cached))
            if needed + (spare if kind == "blocks" else 0) > allocator.num_free:
                return False
        if isinstance(self._pool, WindowedPool):
            return len(self.indices("windows", len(keys))) + spare <= self._pool.free_quota
        return True

    def pin(self, pinned: PinnedBlocks, keys: list[bytes], cache_epoch: int | None) -> None:
        """Pins the cached blocks, and then new ones, which might have evicted those."""
        blocks = {}
        for kind, allocator in self.allocators.items():
            for index in self.indices(kind, len(keys)):
                if keys[index] in allocator.block_of:
                    blocks[kind, index] = allocator.block_of[keys[index]]
                    allocator.share(blocks[kind, index])
                else:
                    pinned.missing.append((kind, index))
        for kind, index in pinned.missing:
            blocks[kind, index] = self.allocators[kind].take()

        pinned.keys = keys
        pinned.cache_epoch = cache_epoch
        pinned.blocks = blocks
        self._count(blocks, +1)

    def publish(self, pinned: PinnedBlocks, parts: Collection[Part]) -> None:
        """Offers parts that have been filled to the prefix cache."""
        for kind, index in parts:
            self.allocators[kind].publish(pinned.blocks[kind, index], pinned.keys[index])

    def unpin(self, pinned: PinnedBlocks) -> None:
        """It is safe to repeat."""
        with pinned.lock:
            blocks, pinned.blocks = pinned.blocks, {}
        # An ending is useless without its beginning, so it is evicted first.
        for (kind, _), block in sorted(blocks.items(), reverse=True):
            self.allocators[kind].release(block)
        self._count(blocks, -1)

    def indices(self, kind: BlockKind, num_blocks: int) -> range:
        """Returns which blocks of this kind a prompt needs in order to go on after so many."""
        pool = self._pool
        if kind == "windows" and isinstance(pool, WindowedPool):
            return range(pool.first_needed(num_blocks * pool.block_size), num_blocks)
        return range(num_blocks - 1 if kind == "states" else 0, num_blocks)

    def _count(self, parts: Collection[Part], sign: int) -> None:
        for kind, _ in parts:
            self._num_pinned[kind] += sign
            if kind == "windows" and isinstance(self._pool, WindowedPool):
                self._pool.free_quota -= sign  # or a step might find no block to take
