"""One rank's part of a model. This base class is the whole model, on a rank that is alone."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from ..errors import one_line


class Shard:
    rank, size = 0, 1
    local_size = 1  # the ranks on this machine

    def part(self, count: int, width: int = 1) -> slice:
        """Its channels, of `count` groups of `width`. If the groups are fewer than the ranks, neighbours share one."""
        first = count * self.rank // self.size
        return slice(first * width, max(count * (self.rank + 1) // self.size, first + 1) * width)

    def vocabulary(self, table: Tensor) -> Tensor:
        """Its rows of an embedding or output layer, then rows of zeros that stand for the other ranks' tokens."""
        if self.size == 1:
            return table
        each = self._tokens_each(len(table))
        own = table[self.rank * each :][:each]
        return functional.pad(
            own, (0, 0, 0, (each // 16 + 1) * 16 - len(own))
        )  # cuBLAS wants aligned sizes

    def own_ids(self, ids: Tensor, vocab_size: int) -> Tensor:
        """Token ids as rows of `vocabulary`."""
        each = self._tokens_each(vocab_size)
        return torch.where(ids // each == self.rank, ids % each, each)

    def join_logits(self, logits: Tensor, vocab_size: int) -> Tensor:
        if self.size == 1:
            return logits
        return torch.cat(self.gather(logits[:, : self._tokens_each(vocab_size)]), dim=1)[
            :, :vocab_size
        ]

    def _tokens_each(self, vocab_size: int) -> int:
        return -(-vocab_size // self.size)

    def gather(self, x: Tensor) -> list[Tensor]:
        return [x]

    def total(self, x: Tensor) -> Tensor:
        return x

    def least(self, number: int) -> int:
        return number

    @contextlib.contextmanager
    def in_turn(self) -> Iterator[None]:
        """The ranks of a machine run the block one after another."""
        yield

    @property
    def failure(self) -> str | None:
        """Why the ranks can take no more steps."""
        return None

    def step_failed(self, error: BaseException) -> str:
        """Returns what to tell the step's requests."""
        return f"{type(error).__name__}: {one_line(error)}"

    def close(self) -> None:
        pass
