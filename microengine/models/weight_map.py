"""Learns where each named tensor belongs, by building the model's layers again without loading."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from microengine_kernels.interface import Matrix, Stack
from microengine_kernels.refill import Target, refill, refill_bias

from ..weights.loader import Fused, Inventory, Loader, WeightSlice
from ..weights.precision import Precision
from .decoder import Decoder
from .model import Model
from .mtp import MtpHead

TABLES = ("model.embed_tokens.weight", "lm_head.weight")  # one matrix, if the model ties them


def is_stack_in_memory(name: str) -> bool:
    """Chooses the layout in which transformers keeps experts, whatever their files have."""
    return name.endswith((".gate_up_proj", ".experts.up_proj"))


class Destination(NamedTuple):
    """The channels of a packed matrix that a part of a named tensor fills."""

    part: WeightSlice
    part_of: Callable[[Tensor], Any]  # takes that part, with any padding
    precision: Precision
    target: Target
    first_channel: int

    @property
    def key(self) -> tuple[int, int | None, int]:
        """The same for all the names under which these channels can be given."""
        return id(self.target.packed), self.target.place_in_stack, self.first_channel

    def fill(self, tensor: Tensor) -> None:
        part = self.part_of(tensor)
        if self.precision.quantization:
            part = part.cpu()  # where loading rounds it
        refill(self.target, self.first_channel, self.precision.convert(part))


class WeightMap(Loader):
    """A loader that hands the layers what they had before, and notes what they ask for.

    Layers work some small tensors out from others. They are given NaN for any that is not in
    `small`, so whatever comes out as NaN keeps its old value.
    """

    def __init__(
        self,
        models: Sequence[Model],
        has: Callable[[str], bool],
        small: Mapping[str, Tensor] | None = None,
    ) -> None:
        """`models` are a decoder and any MTP head. `has` chooses among the experts' layouts."""
        decoder, *heads = models
        assert isinstance(decoder, Decoder)
        super().__init__(_NO_SOURCE, decoder.precision, decoder.backend, decoder.collectives.shard)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.destinations: dict[str, list[Destination]] = defaultdict(list)  # of the matrices
        self.constants: dict[str, float] = {}
        self.small_writes: list[Callable[[], object]] = []  # which put `small` in its places
        self._models = models
        self._has = has
        self._small = small or {}
        self._is_tied = decoder.embedding is decoder.head

        self._follow(decoder)
        again = Decoder(decoder.spec, self, decoder.collectives, for_mtp=bool(heads))
        if self._is_tied:
            (loaded,) = self.shapes.keys() & TABLES
            for name in TABLES:
                self.shapes[name] = self.shapes[loaded]
                self.destinations[name] = self.destinations[loaded]
        self.of_decoder = set(self.shapes)
        for head in heads:
            assert decoder.spec.mtp
            self._follow(head)
            MtpHead(decoder.spec.mtp, self, again)

    def again_with(self, small: Mapping[str, Tensor]) -> "WeightMap":
        return WeightMap(self._models, self._has, small)

    def __contains__(self, name: str) -> bool:
        return self._inventory.answers[name] if name in TABLES else self._has(name)

    def are_equal(self, first: str, second: str, shape: tuple[int, int]) -> bool:
        return self._is_tied

    def floats(self, name: str, *shape: int) -> Tensor:
        self.shapes[name] = shape
        if name in self._small:
            return self._small[name].to("cpu", torch.float32, copy=True)
        return torch.full(shape, torch.nan, dtype=torch.float32, device="cpu")

    def constant(self, name: str) -> float:
        self.shapes[name] = (1,)
        self.constants[name] = self._inventory.constants[name]
        return self.constants[name]

    def integers(self, name: str, count: int) -> Any:
        return self._inventory.fixed[name]

    def mapped_table(self, name: str, width: int) -> Any:
        return self._inventory.fixed[name]

    def to_device(self, tensor: Tensor) -> Tensor:
        old: Tensor = next(self._made)
        if not tensor.isnan().any():
            self.small_writes.append(functools.partial(old.copy_, tensor))
        return old

    def matrix(
        self, *parts: Fused, gated: bool = False, precision: Precision | None = None
    ) -> Matrix:
        old = next(self._made)
        self._note(Target(self.backend, old), parts, precision or self.precision)
        return old

    def stack(self, matrices: Sequence[Fused], *, gated: bool = False) -> Stack:
        old = next(self._made)
        for place, fused in enumerate(matrices):
            self._note(Target(self.backend, old, place), [fused], self.precision)
        return old

    def derived_stack(self, matrices: Iterable[Tensor]) -> Stack:
        old = next(self._made)
        for place, matrix in enumerate(matrices):
            if matrix.isnan().any():
                break
            weight = self.precision.unquantized().convert(matrix)
            target = Target(self.backend, old, place)
            self.small_writes.append(functools.partial(refill, target, 0, weight))
        return old

    def vocabulary_parallel(self, name: str, vocab_size: int, width: int) -> Matrix:
        old = next(self._made)
        precision = self.precision.for_vocabulary()
        part = WeightSlice(f"{name}.weight", (vocab_size, width), self.shard.tokens(vocab_size))
        target = Target(self.backend, old)
        self.shapes[part.name] = part.shape
        self.destinations[part.name].append(
            Destination(part, self.shard.vocabulary_rows, precision, target, 0)
        )
        return old

    def _follow(self, model: Model) -> None:
        assert model.inventory
        self._inventory: Inventory = model.inventory
        self._made: Iterator[Any] = iter(model.inventory.made)

    def _note(self, target: Target, parts: Sequence[Fused], precision: Precision) -> None:
        first_channel = 0
        for part in parts:
            for cut in part.cuts:
                self.shapes[cut.name] = cut.shape
                destination = Destination(cut, cut.of, precision, target, first_channel)
                self.destinations[cut.name].append(destination)
                first_channel += _height(cut)

        biases = [part.bias for part in parts if part.bias is not None]
        if biases:
            bias = torch.cat(biases)
            channels = (~bias.isnan()).nonzero().flatten()
            write = functools.partial(refill_bias, target, channels, bias[channels])
            self.small_writes.append(write)


_NO_SOURCE: Any = None  # every method that would read one is replaced


def _height(cut: WeightSlice) -> int:
    if isinstance(cut.rows, Tensor):
        return len(cut.rows)
    return len(range(cut.shape[-1 if cut.transposed else -2])[cut.rows])
