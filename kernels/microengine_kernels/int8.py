"""Weights as int8, with a scale for each output channel and no calibration."""

import torch
from torch import Tensor

_ROWS_AT_ONCE = 1024  # so that no float32 copy of a large matrix is made


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """int8 `[channels, inputs]`, and the float32 `[channels]` that scale it back."""
    values, scales = (
        torch.empty_like(weight, dtype=torch.int8),
        weight.new_empty(len(weight), dtype=torch.float32),
    )
    for rows, to, scale in zip(
        *(each.split(_ROWS_AT_ONCE) for each in (weight, values, scales)), strict=True
    ):
        scale.copy_(rows.abs().amax(1).float() / 127)
        to.copy_((rows / scale[:, None]).nan_to_num_().round_())
    return values, scales


def dequantize(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return (values * scales[:, None]).to(dtype)
