"""The formats that a weight matrix can have. Every backend packs all of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_ROWS_AT_ONCE = 1024  # so that no float32 copy of a large matrix is made
_LARGEST_INT8 = 127


@dataclass(frozen=True)
class Int8Weight:
    """A matrix of int8 values, with a scale for each output channel."""

    values: Tensor  # int8 [outputs, inputs]
    scales: Tensor  # float32 [outputs]
    dtype: torch.dtype  # what the values are widened to

    @classmethod
    def quantize(cls, weight: Tensor) -> "Int8Weight":
        """Rounds a dense matrix, with no calibration."""
        values = torch.empty_like(weight, dtype=torch.int8)
        scales = weight.new_empty(len(weight), dtype=torch.float32)
        for first in range(0, len(weight), _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            scales[rows] = weight[rows].abs().amax(1).float() / _LARGEST_INT8
            scaled = weight[rows] / scales[rows, None]
            values[rows] = scaled.nan_to_num_().round_()  # a row of zeros gives 0 / 0
        return cls(values, scales, weight.dtype)

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    def dequantize(self) -> Tensor:
        return (self.values * self.scales[:, None]).to(self.dtype)


# An `[outputs, inputs]` matrix. A plain tensor is the dense format.
Weight = Tensor | Int8Weight


def split_scales(weights: Sequence[Weight]) -> tuple[list[Tensor], Tensor | None]:
    """Returns the stored values of each weight, and all their channels' scales if they are int8."""
    dense = [weight for weight in weights if isinstance(weight, Tensor)]
    quantized = [weight for weight in weights if isinstance(weight, Int8Weight)]
    if not quantized:
        return dense, None
    if dense:
        raise ValueError("the parts of a matrix must have the same format")
    scales = torch.cat([weight.scales for weight in quantized])
    return [weight.values for weight in quantized], scales
