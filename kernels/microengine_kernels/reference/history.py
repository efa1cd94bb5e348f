"""Each sequence's latest inputs, in a ring that is indexed by position, and their convolution."""

import torch
from torch import Tensor
from torch.nn import functional

from ..interface import Batch
from ..settings import Convolution


class History:
    """`rings` is `[state slots, length, width]`. The last slot takes the unwanted writes."""

    def __init__(self, rings: Tensor, batch: Batch) -> None:
        paging = batch.attention
        seqs = paging.seq_indices.long()
        self._rings = rings
        self._length = rings.shape[1]
        self._positions = batch.positions.long()
        # These are for each token.
        self._slots = paging.state_slots.long()[seqs]
        self._ends = paging.seq_lens[seqs]
        self._starts = self._ends - paging.query_start_loc.diff()[seqs]

    def earlier(self, x: Tensor, back: int) -> Tensor:
        """Returns the input `back` positions before each row of `x`, or 0 where there is none."""
        wanted = self._positions - back
        stored = torch.where(
            wanted[:, None] < 0, 0, self._rings[self._slots, wanted % self._length]
        )
        rows = torch.arange(len(x), device=x.device) - back
        return torch.where((wanted >= self._starts)[:, None], x[rows.clamp(min=0)], stored)

    def remember(self, x: Tensor) -> None:
        is_recent = self._positions >= self._ends - self._length
        slots = torch.where(is_recent, self._slots, len(self._rings) - 1)
        self._rings[slots, self._positions % self._length] = x

    def convolve(self, x: Tensor, layer: Convolution) -> Tensor:
        """It also remembers `x`."""
        total = torch.zeros_like(x)
        for tap, weights in enumerate(layer.weights.flip(0)):
            total += self.earlier(x, tap * layer.dilation) * weights
        self.remember(x)
        if layer.bias is not None:
            total += layer.bias
        return functional.silu(total) if layer.silu else total
