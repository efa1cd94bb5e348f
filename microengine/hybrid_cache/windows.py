"""The block pool of a model whose layers, or some of them, see only a window of the latest tokens.

Those layers have blocks of their own. A sequence takes one when a step is about to write it, and
gives it back when the window has passed it. So that taking one can never fail, each running
sequence holds a quota, and there are further blocks for the tokens of the steps in flight.
"""

import math
from collections import abc
from typing import NamedTuple

from ..core.scheduler.allocator import BlockAllocator
from ..core.scheduler.blocks import BlockPool, S
from ..core.scheduler.plan import Span
from ..core.scheduler.sequence import Sequence

_STEPS_IN_FLIGHT = 2


class WindowBlocks(NamedTuple):
    """The size of the windowed layers' pool."""

    window: int  # in tokens; the longest, if layers differ
    for_quotas: int
    for_steps: int

    @property
    def total(self) -> int:
        return self.for_quotas + self.for_steps


def largest_quota(window: int, block_size: int) -> int:
    """Returns the blocks that a window can touch. Each of its ends may lie inside a block."""
    return math.ceil(window / block_size) + 2


def blocks_for_steps(budget: int, block_size: int) -> int:
    return math.ceil(_STEPS_IN_FLIGHT * budget / block_size)


class WindowedPool(BlockPool):
    """Also fills each sequence's `window_blocks`, whose entries behind the window are stale."""

    def __init__(
        self, num_blocks: int, block_size: int, caching: bool, windows: WindowBlocks
    ) -> None:
        super().__init__(num_blocks, block_size, caching)
        self.window_blocks = BlockAllocator(windows.total)
        self._window = windows.window
        self._largest_quota = largest_quota(windows.window, block_size)
        self.all_quotas = windows.for_quotas
        self.free_quota = windows.for_quotas
        self._first_held: dict[Sequence, int] = {}  # an index into its `window_blocks`

    @property
    def num_free(self) -> int:
        """The free blocks, or as large a share of them as the quotas leave, if that is less."""
        return min(super().num_free, self.num_blocks * self.free_quota // self.all_quotas)

    def find(self, sequence: Sequence) -> list[int] | None:
        """Cuts the hits back to the last block boundary whose window is still cached."""
        hits = super().find(sequence)
        if hits is None:
            return None
        num_usable = 0
        run_start = 0  # of the cached window blocks that end at `index`
        for index, key in enumerate(sequence.block_keys[: len(hits)]):
            if key not in self.window_blocks.block_of:
                run_start = index + 1
            elif run_start <= self.first_needed((index + 1) * self.block_size):
                num_usable = index + 1
        return hits[:num_usable]

    def admit(self, sequence: Sequence, hits: abc.Sequence[int], spare: int) -> bool:
        quota = self._quota(math.ceil(sequence.length / self.block_size))
        if quota + spare > self.free_quota or not super().admit(sequence, hits, spare):
            return False
        self.free_quota -= quota

        first = self.first_needed(len(hits) * self.block_size)
        held = [self.window_blocks.block_of[key] for key in sequence.block_keys[first : len(hits)]]
        for block in held:
            self.window_blocks.share(block)
        sequence.window_blocks = [0] * first + held
        self._first_held[sequence] = first
        return True

    def reserve(self, sequence: Sequence, length: int, spare: int = 0) -> bool:
        if length <= len(sequence.blocks) * self.block_size:
            return True
        growth = self._quota(math.ceil(length / self.block_size))
        growth -= self._quota(len(sequence.blocks))
        if growth and growth + spare > self.free_quota:
            return False
        if not super().reserve(sequence, length, spare):
            return False
        self.free_quota -= growth
        return True

    def prepare(self, plan: list[Span[S]]) -> list[Span[S]]:
        for span in plan:
            blocks = span.sequence.window_blocks
            while len(blocks) * self.block_size < span.end:
                blocks.append(self.window_blocks.take())
        return plan

    def publish(self, sequence: Sequence, num_committed: int) -> None:
        if self.caching:
            for index in range(sequence.num_published, num_committed // self.block_size):
                key = self.keys(sequence)[index]
                self.window_blocks.publish(sequence.window_blocks[index], key)
        super().publish(sequence, num_committed)

        first = self.first_needed(num_committed)
        for block in sequence.window_blocks[self._first_held[sequence] : first]:
            self.window_blocks.release(block)
        self._first_held[sequence] = first
        self.take_back(sequence)  # the blocks of rejected drafts

    def take_back(self, sequence: Sequence) -> None:
        num_kept = math.ceil(sequence.num_computed / self.block_size)
        if len(sequence.window_blocks) > num_kept:
            for block in sequence.window_blocks[num_kept:]:
                self.window_blocks.release(block)
            sequence.window_blocks = sequence.window_blocks[:num_kept]  # a list only ever grows

    def release(self, sequence: Sequence) -> None:
        self.free_quota += self._quota(len(sequence.blocks))
        for block in sequence.window_blocks[self._first_held.pop(sequence) :]:
            self.window_blocks.release(block)
        sequence.window_blocks = []
        super().release(sequence)

    def _quota(self, num_blocks: int) -> int:
        return min(num_blocks, self._largest_quota)

    def first_needed(self, position: int) -> int:
        """Returns the index of the first block that a query at this position reads."""
        return max(0, position - self._window + 1) // self.block_size
