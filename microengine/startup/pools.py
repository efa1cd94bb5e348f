"""Shares the memory for paged caches between the pool of blocks and that of windowed layers."""

import math
from typing import NamedTuple

from ..config import EngineConfig
from ..core.worker.kv_cache import bytes_per_sequence, bytes_per_token, windowed_specs
from ..hybrid_cache.windows import WindowBlocks, blocks_for_steps, largest_quota
from ..models.model import Model

_KEPT_WINDOWS = 2  # for each sequence that may run: its own, and one in the prefix cache


class PoolSizes(NamedTuple):
    num_blocks: int
    num_quota_blocks: int  # of the windowed layers, if they have a pool


class Pools:
    """Knows what a block of each pool takes, and how many could ever be of use."""

    def __init__(
        self, config: EngineConfig, models: list[Model], context: int, budget: int, num_sharing: int
    ) -> None:
        """`num_sharing` ranks share the same memory."""
        self._block_size = config.block_size
        self._context_blocks = math.ceil(context / config.block_size)
        # The scheduler keeps one block spare for each sequence.
        useful = config.max_num_seqs * (self._context_blocks + 1)
        addressable = (2**31 - 1) // config.block_size - 1  # `slot_mapping` is int32
        self._most_blocks = min(useful, addressable)

        specs = windowed_specs(models[0])
        self.window = max((spec.window or 0 for spec in specs), default=0)
        if self.window >= context or bytes_per_sequence(models[0]):
            self.window = 0  # the windowed layers share the blocks of the others
        self._window_bytes = 0
        self._step_blocks = 0
        self._most_quotas = 0
        if self.window:
            token_bytes = sum(spec.token_bytes for spec in specs)
            self._window_bytes = num_sharing * config.block_size * token_bytes
            self._step_blocks = blocks_for_steps(budget, config.block_size)
            quota = largest_quota(self.window, config.block_size)
            self._most_quotas = _KEPT_WINDOWS * config.max_num_seqs * quota
        all_bytes = num_sharing * config.block_size * bytes_per_token(models)
        self._block_bytes = all_bytes - self._window_bytes

    def with_blocks(self, num_blocks: int) -> PoolSizes:
        return PoolSizes(num_blocks, min(num_blocks, self._most_quotas))

    def within(self, room: int) -> PoolSizes:
        """Returns the largest useful pools that fit in this many bytes, if any do.

        Long sequences need more of the other layers' blocks than of the windowed layers'. So up to
        half of the room goes to one whole context first, and the rest gives both pools as many.
        """
        room = max(0, room - self._step_blocks * self._window_bytes)
        num_quota_blocks = 0
        if self.window:
            for_context = min(room // 2, self._context_blocks * self._block_bytes)
            fitting = (room - for_context) // (self._block_bytes + self._window_bytes)
            num_quota_blocks = min(fitting, self._most_quotas, self._most_blocks)
            room -= num_quota_blocks * self._window_bytes
        fitting = room // self._block_bytes if self._block_bytes else self._most_blocks
        return PoolSizes(min(fitting, self._most_blocks), num_quota_blocks)

    def bytes_of(self, sizes: PoolSizes) -> int:
        window_blocks = sizes.num_quota_blocks + self._step_blocks
        return sizes.num_blocks * self._block_bytes + window_blocks * self._window_bytes

    def window_blocks(self, sizes: PoolSizes) -> WindowBlocks | None:
        if not self.window:
            return None
        return WindowBlocks(self.window, sizes.num_quota_blocks, self._step_blocks)

    def longest_sequence(self, sizes: PoolSizes) -> int:
        """Returns the most tokens of one sequence that the pools can hold."""
        num_blocks = sizes.num_blocks
        if self.window and sizes.num_quota_blocks < largest_quota(self.window, self._block_size):
            num_blocks = min(num_blocks, sizes.num_quota_blocks)
        return num_blocks * self._block_size
