"""Takes a checkpoint's named matrices, slices them for the rank, and packs them for a backend."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from microengine_kernels.formats import Weight
from microengine_kernels.interface import Backend, Matrix, Norm

from .precision import Precision
from .shard import Channels, Shard

_ALL = slice(None)


class Source(Protocol):
    """A checkpoint's tensors, by name."""

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: Sequence[int]) -> Tensor:
        """Returns a tensor as it is stored. It must have this shape."""


class Destination(NamedTuple):
    """Where one of the checkpoint's matrices went."""

    matrix: Matrix  # the backend's matrix that holds it, perhaps beside others
    first_channel: int  # its first output channel there
    rows: slice  # the part of the checkpoint's matrix that this rank keeps
    columns: slice
    nbytes: int


class _Part(NamedTuple):
    """This rank's slice of one named matrix, in its final format."""

    name: str
    weight: Weight
    rows: slice = _ALL
    columns: slice = _ALL


class Loader:
    """Gives layers their weights, by the names that the checkpoint has for them."""

    def __init__(
        self, source: Source, precision: Precision, backend: Backend, shard: Shard
    ) -> None:
        self.precision = precision
        self.backend = backend
        self.shard = shard
        self.destinations: dict[str, Destination] = {}
        self._source = source

    def norm(self, name: str, width: int, eps: float) -> Norm:
        weight = self._vector(f"{name}.weight", width)
        return Norm(weight.to(self.backend.device), eps)

    def column_parallel(
        self,
        prefix: str,
        outputs: Mapping[str, Channels],
        num_inputs: int,
        *,
        bias: bool = False,
        gated: bool = False,
    ) -> Matrix:
        """Fuses projections of one input into one matrix. Each rank keeps some of the outputs.

        A gated pair computes `silu(first) * second`.
        """
        parts = []
        biases = []
        for projection, channels in outputs.items():
            name = f"{prefix}.{projection}"
            rows = self.shard.part(channels)
            stored = self._source.read(f"{name}.weight", (channels.total, num_inputs))
            parts.append(_Part(f"{name}.weight", self.precision.convert(stored[rows]), rows=rows))
            if bias:
                biases.append(self._vector(f"{name}.bias", channels.total)[rows])
        return self._pack(parts, torch.cat(biases) if bias else None, gated)

    def row_parallel(
        self, name: str, inputs: Channels, num_outputs: int, *, bias: bool = False
    ) -> Matrix:
        """Loads a projection of which each rank keeps some of the inputs.

        The ranks' results must be summed, so only the first rank has the bias.
        """
        columns = self.shard.part(inputs)
        stored = self._source.read(f"{name}.weight", (num_outputs, inputs.total))
        part = _Part(f"{name}.weight", self.precision.convert(stored[:, columns]), columns=columns)
        if bias and self.shard.rank == 0:
            return self._pack([part], self._vector(f"{name}.bias", num_outputs))
        return self._pack([part])

    def vocabulary_parallel(self, name: str, vocab_size: int, width: int) -> Matrix:
        """Loads an embedding or output layer. Each rank keeps some of the tokens."""
        stored = self._source.read(f"{name}.weight", (vocab_size, width))
        weight = self.precision.convert(self.shard.vocabulary_rows(stored))
        return self._pack([_Part(f"{name}.weight", weight, rows=self.shard.tokens(vocab_size))])

    def has(self, name: str) -> bool:
        return f"{name}.weight" in self._source

    def are_equal(self, first: str, second: str, shape: tuple[int, int]) -> bool:
        """Returns whether two matrices of the checkpoint have the same values."""
        matrices = [self._source.read(f"{name}.weight", shape) for name in (first, second)]
        return torch.equal(*(matrix.to(self.precision.dtype) for matrix in matrices))

    def _vector(self, name: str, size: int) -> Tensor:
        """Returns a norm's weight or a bias in float32, which is how every op uses them."""
        return self._source.read(name, (size,)).to(torch.float32, copy=True)

    def _pack(self, parts: list[_Part], bias: Tensor | None = None, gated: bool = False) -> Matrix:
        matrix = self.backend.pack([part.weight for part in parts], bias, gated=gated)
        first_channel = 0
        for part in parts:
            self.destinations[part.name] = Destination(
                matrix, first_channel, part.rows, part.columns, part.weight.nbytes
            )
            first_channel += part.weight.shape[0]
        return matrix
