"""Weights as int8, with a scale for each output channel and no calibration."""

import torch
from torch import Tensor

_INT8_MAX = 127
_ROWS_AT_ONCE = 1024  # so that no float32 copy of a large matrix is made


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns int8 `[channels, inputs]`, and the float32 `[channels]` that scale it back."""
    values = torch.empty_like(weight, dtype=torch.int8)
    scales = weight.new_empty(len(weight), dtype=torch.float32)

    for start in range(0, len(weight), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        scales[rows] = weight[rows].abs().amax(1).float() / _INT8_MAX
        scaled = weight[rows] / scales[rows, None]
        values[rows] = scaled.nan_to_num_().round_()  # a row of zeros gives 0 / 0
    return values, scales


def dequantize(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the weights that the results of `quantize` stand for."""
    return (values * scales[:, None]).to(dtype)
