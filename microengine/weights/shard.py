"""Says which part of each weight belongs to one rank of a split model."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from microengine_kernels.blocks import BlockWeight

_ROW_ALIGNMENT = 16  # cuBLAS is slow on other sizes


class Channels(NamedTuple):
    """One side of a matrix, as groups of channels that must stay on one rank, such as heads."""

    num_groups: int
    group_size: int = 1

    @property
    def total(self) -> int:
        return self.num_groups * self.group_size


class Shard(NamedTuple):
    """One rank's share of a model. The default is the whole model."""

    rank: int = 0
    size: int = 1  # the number of ranks

    def groups(self, channels: Channels) -> range:
        """Returns this rank's groups. If they are fewer than the ranks, neighbours share one."""
        first = channels.num_groups * self.rank // self.size
        end = channels.num_groups * (self.rank + 1) // self.size
        return range(first, max(end, first + 1))

    def part(self, channels: Channels) -> slice:
        """Returns this rank's channels."""
        groups = self.groups(channels)
        return slice(groups.start * channels.group_size, groups.stop * channels.group_size)

    def tokens_per_rank(self, vocab_size: int) -> int:
        return math.ceil(vocab_size / self.size)

    def tokens(self, vocab_size: int) -> slice:
        """Returns the ids whose rows of the embedding and output layer this rank holds."""
        count = self.tokens_per_rank(vocab_size)
        return slice(self.rank * count, (self.rank + 1) * count)

    def vocabulary_rows(self, table: Tensor | BlockWeight) -> Tensor | BlockWeight:
        """Returns this rank's rows of an embedding or output layer.

        At least one row of zeros follows them, which stands for the other ranks' tokens.
        """
        if self.size == 1:
            return table
        tokens = self.tokens(table.shape[0])
        num_rows = (self.tokens_per_rank(table.shape[0]) // _ROW_ALIGNMENT + 1) * _ROW_ALIGNMENT
        if isinstance(table, BlockWeight):
            return table.rows(tokens).padded(num_rows)
        own = table[tokens]
        return functional.pad(own, (0, 0, 0, num_rows - len(own)))

    def local_ids(self, ids: Tensor, vocab_size: int) -> Tensor:
        """Returns token ids as indices into `vocabulary_rows`."""
        count = self.tokens_per_rank(vocab_size)
        return torch.where(ids // count == self.rank, ids % count, count)
