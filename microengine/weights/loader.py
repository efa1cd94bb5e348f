"""Takes a checkpoint's named matrices, slices them for the rank, and packs them for a backend."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from microengine_kernels.blocks import BlockWeight
from microengine_kernels.formats import Weight, kind_of
from microengine_kernels.interface import Backend, Matrix, Projection, Stack
from microengine_kernels.settings import Norm

from ..errors import ModelLoadError
from .mapped_table import MappedTable
from .precision import Precision
from .shard import Channels, Shard
from .source import Source, Stored

_ALL = slice(None)


class NormStyle(NamedTuple):
    """How a family's RMS norms work."""

    eps: float
    offset: float = 0.0  # added to the stored weight; Gemma stores its weights less 1


class WeightSlice(NamedTuple):
    """A part of one of the checkpoint's tensors, which is an `[outputs, inputs]` matrix."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    rows: slice | Tensor = _ALL
    columns: slice = _ALL
    expert: int | None = None  # which matrix it is, of a tensor that stacks several
    transposed: bool = False  # whether it is stored as `[inputs, outputs]`

    def of(self, stored: Stored) -> Stored:
        if isinstance(stored, BlockWeight):  # a source gives these one matrix at a time
            return stored.rows(self.rows).columns(self.columns)
        if self.expert is not None:
            stored = stored[self.expert]
        if self.transposed:
            stored = stored.T
        return stored[self.rows][:, self.columns]


class Fused(NamedTuple):
    """The cuts that make one matrix, and its float32 bias."""

    cuts: Sequence[WeightSlice]
    bias: Tensor | None = None


class Inventory(NamedTuple):
    """What a loader has made, in order. `WeightMap` finds from it where each weight went."""

    made: list[Matrix | Stack | Tensor]
    answers: dict[str, bool]  # whether the checkpoint had each name that a layer asked about
    constants: dict[str, float]
    fixed: dict[str, Any]  # the tables that stay in their files, and their integers


class Loader:
    """Gives layers their weights, by the names that the checkpoint has for them."""

    def __init__(
        self,
        source: Source,
        precision: Precision,
        backend: Backend,
        shard: Shard,
        on_bytes: Callable[[int], object] = lambda _: None,
    ) -> None:
        self._on_bytes = on_bytes
        self.precision = precision
        self.backend = backend
        self.shard = shard
        self.num_bytes = 0  # of the matrices so far
        self.inventory = Inventory(made=[], answers={}, constants={}, fixed={})
        self._source = source

    def __contains__(self, name: str) -> bool:
        self.inventory.answers[name] = name in self._source
        return self.inventory.answers[name]

    def floats(self, name: str, *shape: int) -> Tensor:
        """Returns a small tensor on the host in float32, which is how every op uses them."""
        stored = self._source.read(name, shape)
        if isinstance(stored, BlockWeight):
            return stored.dequantize().view(shape)
        return stored.to(torch.float32, copy=True)

    def to_device(self, tensor: Tensor) -> Tensor:
        kept = tensor.clone(memory_format=torch.contiguous_format).to(self.backend.device)
        self.inventory.made.append(kept)
        return kept

    def constant(self, name: str) -> float:
        """Returns a single number. It is built into the forward pass, so it can never change."""
        self.inventory.constants[name] = self.floats(name, 1).item()
        return self.inventory.constants[name]

    def integers(self, name: str, count: int) -> list[int]:
        self.inventory.fixed[name] = integers = self._source.integers(name, count)
        return integers

    def mapped_table(self, name: str, width: int) -> MappedTable:
        self.inventory.fixed[name] = table = self._source.mapped_table(name, width)
        return table

    def norm(self, name: str, width: int, style: NormStyle) -> Norm:
        weight = self.floats(f"{name}.weight", width) + style.offset
        return Norm(self.to_device(weight), style.eps)

    def projection(
        self, name: str, shape: tuple[int, int], rows: slice | Tensor = _ALL, *, bias: bool = False
    ) -> Fused:
        """Describes some rows of a linear layer, and reads their bias."""
        cuts = [WeightSlice(f"{name}.weight", shape, rows)]
        if bias:
            return Fused(cuts, self.floats(f"{name}.bias", shape[0])[rows])
        return Fused(cuts)

    def fused_projection(self, name: str, outputs: Sequence[Channels], num_inputs: int) -> Fused:
        """Describes this rank's rows of a linear layer that stores several, one below another."""
        shape = (sum(channels.total for channels in outputs), num_inputs)
        cuts = []
        first_row = 0
        for channels in outputs:
            own = self.shard.part(channels)
            rows = slice(first_row + own.start, first_row + own.stop)
            cuts.append(WeightSlice(f"{name}.weight", shape, rows))
            first_row += channels.total
        return Fused(cuts)

    def matrix(
        self, *parts: Fused, gated: bool = False, precision: Precision | None = None
    ) -> Matrix:
        """Fuses projections of one input into one matrix, in the model's precision by default."""
        cuts = [cut for part in parts for cut in part.cuts]
        biases = [part.bias for part in parts if part.bias is not None]
        precision = precision or (self.precision.for_gates() if gated else self.precision)
        weights = [self._read(cut, precision) for cut in cuts]
        matrix = self.backend.pack(weights, torch.cat(biases) if biases else None, gated=gated)
        self.inventory.made.append(matrix)
        return matrix

    def stack(self, matrices: Sequence[Fused], *, gated: bool = False) -> Stack:
        """Loads matrices of one shape, such as a layer's experts, one at a time."""
        precision = self.precision.for_gates() if gated else self.precision
        kinds = set()

        def projections() -> Iterator[Projection]:
            for fused in matrices:
                weights = [self._read(cut, precision) for cut in fused.cuts]
                kinds.add(tuple(map(kind_of, weights)))
                if len(kinds) > 1:
                    message = f"{fused.cuts[0].name} is not in the format of the experts before it"
                    raise ModelLoadError(message, "model")
                yield Projection(weights, fused.bias)

        stack = self.backend.pack_stack(projections(), gated=gated)
        self.inventory.made.append(stack)
        return stack

    def derived_stack(self, matrices: Iterable[Tensor]) -> Stack:
        """Packs matrices that a layer has worked out from the checkpoint's, without quantising."""
        weights = [self.precision.unquantized().convert(matrix) for matrix in matrices]
        self.num_bytes += sum(weight.nbytes for weight in weights)
        stack = self.backend.pack_stack(Projection([weight]) for weight in weights)
        self.inventory.made.append(stack)
        return stack

    def column_parallel(
        self,
        prefix: str,
        outputs: Mapping[str, Channels],
        num_inputs: int,
        *,
        bias: bool = False,
        gated: bool = False,
    ) -> Matrix:
        """Fuses projections of one input into one matrix. Each rank keeps some of the outputs."""
        parts = []
        for name, channels in outputs.items():
            shape = (channels.total, num_inputs)
            rows = self.shard.part(channels)
            parts.append(self.projection(f"{prefix}.{name}", shape, rows, bias=bias))
        return self.matrix(*parts, gated=gated)

    def row_parallel(
        self, name: str, inputs: Channels, num_outputs: int, *, bias: bool = False
    ) -> Matrix:
        """Loads a projection of which each rank keeps some of the inputs.

        The ranks' results must be summed, so only the first rank keeps the bias. All read it, so
        that they know the same names when new weights come.
        """
        cut = WeightSlice(
            f"{name}.weight", (num_outputs, inputs.total), columns=self.shard.part(inputs)
        )
        summand = self.floats(f"{name}.bias", num_outputs) if bias else None
        return self.matrix(Fused([cut], summand if self.shard.rank == 0 else None))

    def vocabulary_parallel(self, name: str, vocab_size: int, width: int) -> Matrix:
        """Loads an embedding or output layer. Each rank keeps some of the tokens."""
        stored = self._source.read(f"{name}.weight", (vocab_size, width))
        weight = self.precision.for_vocabulary().convert(self.shard.vocabulary_rows(stored))
        matrix = self.backend.pack([weight])
        self.num_bytes += weight.nbytes
        self._on_bytes(weight.nbytes)
        self.inventory.made.append(matrix)
        return matrix

    def are_equal(self, first: str, second: str, shape: tuple[int, int]) -> bool:
        """Returns whether two matrices of the checkpoint have the same values."""
        one, other = (self._source.read(f"{name}.weight", shape) for name in (first, second))
        if isinstance(one, BlockWeight) or isinstance(other, BlockWeight):
            return False
        return torch.equal(one.to(self.precision.dtype), other.to(self.precision.dtype))

    def _read(self, cut: WeightSlice, precision: Precision) -> Weight:
        weight = precision.convert(cut.of(self._source.read(cut.name, cut.shape)))
        self.num_bytes += weight.nbytes
        self._on_bytes(weight.nbytes)
        return weight
