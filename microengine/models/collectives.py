"""How the ranks of a split model exchange tensors."""

import torch
from torch import Tensor

from ..weights.shard import Shard


class Collectives:
    """The exchanges between ranks. This base class is a rank that is alone."""

    shard = Shard()
    local_size = 1  # the ranks on this machine

    def all_gather(self, x: Tensor) -> list[Tensor]:
        """Returns every rank's `x`, in the order of the ranks."""
        return [x]

    def all_reduce(self, x: Tensor) -> Tensor:
        """Returns the sum of every rank's `x`."""
        return x

    def minimum(self, number: int) -> int:
        """Returns the least of every rank's `number`."""
        return number

    def gather_logits(self, logits: Tensor, vocab_size: int) -> Tensor:
        """Returns the whole vocabulary's logits, given this rank's."""
        if self.shard.size == 1:
            return logits
        own = logits[:, : self.shard.tokens_per_rank(vocab_size)]
        return torch.cat(self.all_gather(own), dim=1)[:, :vocab_size]
