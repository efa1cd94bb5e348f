"""Rounds a dense matrix to four bits, with no calibration."""

import torch
from torch import Tensor
from torch.nn import functional

from .blocks import BlockFormat, BlockScales, BlockWeight, Codes

_FORMAT = BlockFormat(Codes.BITS4, group=32, block=256, byte_inputs=True)
_LARGEST_CODE = 15
_LARGEST_INT8 = 127
_ROWS_AT_ONCE = 256  # so that the float32 copies stay in the CPU's cache


def quantize_int4(weight: Tensor) -> BlockWeight:
    """Gives each group of 32 weights a step and a minimum, which take 0.75 bits a weight more."""
    parts = [_quantize_rows(rows.float()) for rows in weight.split(_ROWS_AT_ONCE)]
    codes = torch.cat([codes for codes, _ in parts])
    scales = BlockScales.join([scales for _, scales in parts], torch.cat)
    return BlockWeight(codes, _FORMAT, scales, weight.dtype)


def _quantize_rows(rows: Tensor) -> tuple[Tensor, BlockScales]:
    num_inputs = rows.shape[1]
    groups = _in_runs(rows, _FORMAT.group)
    lowest, highest = groups.aminmax(dim=-1)

    # Fit a line from the codes of a first rounding to the weights. It errs less than their range.
    codes = _round(groups, (highest - lowest) / _LARGEST_CODE, -lowest)
    mean_codes = _mean(codes)
    centred = codes - mean_codes[..., None]
    steps = (_mean(centred * groups) / _mean(centred.square())).nan_to_num_()
    minimums = steps * mean_codes - _mean(groups)

    block_scales, group_scales, steps = _in_two_levels(steps)
    block_mins, group_mins, minimums = _in_two_levels(minimums)
    codes = _round(groups, steps, minimums).flatten(1)[:, :num_inputs].to(torch.uint8)
    row_scales = rows.new_ones(len(rows))
    return codes, BlockScales(row_scales, block_scales, block_mins, group_scales, group_mins)


def _mean(groups: Tensor) -> Tensor:
    """Adds pairwise, since the order of torch's own sums follows the CPU's vector width."""
    while groups.shape[-1] > 1:
        groups = torch.add(*groups.chunk(2, dim=-1))
    return groups[..., 0] / _FORMAT.group


def _round(groups: Tensor, steps: Tensor, minimums: Tensor) -> Tensor:
    codes = (groups + minimums[..., None]).div_(steps[..., None])
    return codes.nan_to_num_().round_().clamp_(0, _LARGEST_CODE)  # equal weights give 0 / 0


def _in_two_levels(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns a float for each block, an int8 for each group, and the products of the two."""
    blocks = _in_runs(values, _FORMAT.block // _FORMAT.group)
    units = blocks.abs().amax(-1, keepdim=True) / _LARGEST_INT8
    counts = (blocks / units).nan_to_num_().round_()
    kept = slice(values.shape[1])
    return (
        units[..., 0],
        counts.flatten(1)[:, kept].to(torch.int8),
        (counts * units).flatten(1)[:, kept],
    )


def _in_runs(rows: Tensor, length: int) -> Tensor:
    """Cuts each row into runs. The last is filled up with its last value."""
    padded = functional.pad(rows, (0, -rows.shape[1] % length), "replicate")
    return padded.view(len(rows), -1, length)
