"""Finds the faults of a checkpoint from its headers, before any large tensor is read."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from microengine_kernels.interface import Matrix, Stack

from .loader import Fused, Loader
from .precision import Precision


class DryRunLoader(Loader):
    """Checks each matrix that it is asked for, and returns None in its place."""

    def matrix(
        self, *parts: Fused, gated: bool = False, precision: Precision | None = None
    ) -> Matrix:
        for part in parts:
            for cut in part.cuts:
                self._source.check(cut.name, cut.shape)

    def stack(self, matrices: Sequence[Fused], *, gated: bool = False) -> Stack:
        return self.matrix(*matrices)

    def derived_stack(self, matrices: Iterable[Tensor]) -> Stack:
        return None

    def vocabulary_parallel(self, name: str, vocab_size: int, width: int) -> Matrix:
        return self.matrix(self.projection(name, (vocab_size, width)))

    def are_equal(self, first: str, second: str, shape: tuple[int, int]) -> bool:
        return False
