"""Hands out the blocks of the KV pool."""

from .sequence import Sequence


class BlockPool:
    """Reuses freed blocks before new ones, so that memory is touched only as far as the load has reached."""

    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.num_blocks, self.block_size = num_blocks, block_size
        self._freed: list[int] = []
        self._first_unused = 0

    @property
    def num_free(self) -> int:
        return self.num_blocks - self._first_unused + len(self._freed)

    def reserve(self, sequence: Sequence, spare: int = 0) -> bool:
        """Gives `sequence` blocks for all its tokens, unless that would leave fewer than `spare` free."""
        missing = -(-sequence.length // self.block_size) - len(sequence.blocks)
        if missing + spare > self.num_free:
            return False
        for _ in range(missing):
            if not self._freed:
                self._freed.append(self._first_unused)
                self._first_unused += 1
            sequence.blocks.append(self._freed.pop())
        return True

    def release(self, sequence: Sequence) -> None:
        self._freed.extend(reversed(sequence.blocks))
        sequence.blocks = []
