"""The formats that a weight matrix can have. Every backend packs all of them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .blocks import BlockFormat, BlockScales, BlockWeight, Codes, look_up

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
Weight = Tensor | Int8Weight | BlockWeight


def kind_of(weight: Weight) -> object:
    """Returns a value that is equal for weights that can be joined into one matrix."""
    if isinstance(weight, BlockWeight):
        return weight.kind
    return type(weight), weight.dtype


def runs_of_one_kind(
    weights: Sequence[Weight], bias: Tensor | None, gated: bool
) -> list[tuple[list[Weight], Tensor | None]]:
    """Cuts the parts of a matrix into runs that can be joined, each with its part of the bias.

    The halves of a gated matrix cannot be apart, so if they differ both take a wider format.
    """
    if gated and len(set(map(kind_of, weights))) > 1:
        weights = _in_a_common_format(weights)
    runs = [list(run) for _, run in itertools.groupby(weights, kind_of)]
    if bias is None:
        return [(run, None) for run in runs]
    heights = [sum(weight.shape[0] for weight in run) for run in runs]
    return list(zip(runs, bias.split(heights), strict=True))


def _in_a_common_format(weights: Sequence[Weight]) -> list[Weight]:
    """Returns the same values, with 8-bit codes if they all have integer codes, or as float32."""
    blocks = [each for each in weights if isinstance(each, BlockWeight)]
    if len(blocks) < len(weights) or any(each.format.codes is Codes.E4M3 for each in blocks):
        return [
            each.float() if isinstance(each, Tensor) else each.dequantize().float()
            for each in weights
        ]
    return list(map(_with_plain_groups, blocks))


def _with_plain_groups(weight: BlockWeight) -> BlockWeight:
    """Returns a matrix with 8-bit codes, and a float32 scale and minimum for every 16 of them."""
    group = 16
    starts = torch.arange(0, weight.shape[1], group)
    old = weight.format

    def for_each_group(of_blocks: Tensor, of_groups: Tensor | None) -> Tensor:
        factors = of_blocks.float()[:, starts // old.block]
        return factors if of_groups is None else factors * of_groups[:, starts // old.group]

    given = weight.scales
    steps = for_each_group(given.block_scales, given.group_scales)
    codes = weight.codes
    offset = old.offset
    if old.values:
        offset = 128
        codes = look_up(old.values, codes).view(torch.uint8) ^ offset
    minimums = steps * offset
    if given.block_mins is not None:
        minimums = for_each_group(given.block_mins, given.group_mins)
    scales = BlockScales(given.row_scales, steps, minimums)
    return BlockWeight(codes, BlockFormat(Codes.BITS8, group, group), scales, weight.dtype)


def split_scales(weights: Sequence[Weight]) -> tuple[list[Tensor], Tensor | None]:
    """Returns the values of dense or int8 weights, and all their channels' scales if int8."""
    dense = [weight for weight in weights if isinstance(weight, Tensor)]
    quantized = [weight for weight in weights if isinstance(weight, Int8Weight)]
    if not quantized:
        return dense, None
    scales = torch.cat([weight.scales for weight in quantized])
    return [weight.values for weight in quantized], scales


def kv_token_bytes(kv_heads: int, head_dim: int, dtype: torch.dtype) -> int:
    """Returns the size of a token's keys and values in one layer. Integer heads have a scale."""
    scale_bytes = 0 if dtype.is_floating_point else torch.float32.itemsize
    return 2 * kv_heads * (head_dim * dtype.itemsize + scale_bytes)
