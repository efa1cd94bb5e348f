"""What the forms of a quantised matrix have in common."""

import abc
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from microengine_kernels.blocks import (
    GROUP_MULTIPLE,
    SMALLEST_GROUP,
    BlockFormat,
    BlockScales,
    BlockWeight,
    Codes,
)

from ..safetensors import FLOAT_TYPES, SafetensorsSource
from .config import Scheme

FLOATS = tuple(FLOAT_TYPES)
WORD_BITS = 32


class StoredMatrix(abc.ABC):
    """A linear layer's `[outputs, inputs]` weights, as several tensors under the layer's name."""

    def __init__(
        self, files: SafetensorsSource, scheme: Scheme, layer: str, shape: Sequence[int]
    ) -> None:
        self._files = files
        self._layer = layer
        self.scheme = scheme
        self.outputs, self.inputs = shape
        if self.has("pre_quant_scale"):
            raise self.fault("pre_quant_scale", "scales the inputs, which is not supported")
        self.check()

    @abc.abstractmethod
    def check(self) -> None:
        """Works out the format from the tensors' headers, and refuses any that does not fit it."""

    @abc.abstractmethod
    def read(self) -> BlockWeight: ...

    def has(self, part: str) -> bool:
        return f"{self._layer}.{part}" in self._files.entries

    def shape(self, part: str) -> list[int]:
        return self._files.entry(f"{self._layer}.{part}").shape

    def type(self, part: str) -> str:
        return self._files.entry(f"{self._layer}.{part}").type

    def expect(self, part: str, types: Sequence[str], *shape: int) -> None:
        self._files.expect(f"{self._layer}.{part}", types, shape)

    def load(self, part: str) -> Tensor:
        return self._files.load(f"{self._layer}.{part}")

    def fault(self, part: str, problem: str) -> Exception:
        return self._files.fault(f"{self._layer}.{part}", problem)

    def span(self, part: str, count: int, length: int) -> int:
        """Returns how many of `length` rows or inputs share a scale, if `part` has `count`."""
        for size in (length, 1, *sorted(self.scheme.group_sizes)):
            if math.ceil(length / size) == count:
                return size
        problem = f"has shape {self.shape(part)}, which fits no group size in config.json"
        raise self.fault(part, problem)

    def group_size(self, part: str, num_groups: int) -> int:
        """Returns how many inputs share a scale."""
        size = self.span(part, num_groups, self.inputs)
        if num_groups == 1:
            return size + -size % GROUP_MULTIPLE
        if size != SMALLEST_GROUP and size % GROUP_MULTIPLE:
            allowed = f"{SMALLEST_GROUP} or a multiple of {GROUP_MULTIPLE}"
            problem = f"has groups of {size}, and not of {allowed}"
            raise self.fault(part, problem)
        return size

    def check_groups_are_in_order(self, part: str, group: int) -> None:
        if self.has(part) and self.load(part).tolist() != [i // group for i in range(self.inputs)]:
            raise self.fault(part, "scatters the groups (desc_act), which is not supported")


def integer_weight(
    codes: Tensor, bits: int, group: int, scales: Tensor, zeros: Tensor | None
) -> BlockWeight:
    """Returns `(codes - zeros) * scales`. With no `zeros`, they are the middle code."""
    kind = Codes(str(bits))
    ones = torch.ones(len(codes), dtype=torch.float32)
    if zeros is None:
        format = BlockFormat(kind, group, group, offset=2 ** (bits - 1))
        return BlockWeight(codes, format, BlockScales(ones, scales))

    factors = BlockScales(ones, scales, block_mins=scales, group_mins=zeros.to(torch.int8))
    if bits == 8:  # such zero points do not fit int8, but their products are exact in float32
        factors = BlockScales(ones, scales.float(), block_mins=scales.float() * zeros)
    return BlockWeight(codes, BlockFormat(kind, group, group), factors)
