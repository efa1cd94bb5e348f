"""The IQ1, IQ2 and IQ3 types, whose weights come from grids that the `gguf` package holds.

Each weight is a small whole number, times an odd scale for its group, times a float for its block.
So the package decodes blocks whose float is 1, and dividing by the odd scales leaves codes.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from microengine_kernels.bit_fields import bit_fields
from microengine_kernels.blocks import BlockFormat, BlockWeight, Codes

from .block_types import TensorType, block_weight, float16s, int8s

_BLOCK = 256
_ONE = torch.tensor([0x00, 0x3C], dtype=torch.uint8)  # as a float16


class _Grid(NamedTuple):
    values: tuple[int, ...]  # ascending
    divisor: int  # of the block's float
    group_scales: Callable[[Tensor], Tensor]  # takes the blocks


def _with_signs(*sizes: int) -> tuple[int, ...]:
    return tuple(sorted([*sizes, *(-size for size in sizes)]))


def _odd(fields: Tensor) -> Tensor:
    return 2 * int8s(fields) + 1


def _last_nibbles(count: int) -> Callable[[Tensor], Tensor]:
    return lambda blocks: _odd(bit_fields(blocks[..., -count:], run=1, width=4))


def _iq1_s_scales(blocks: Tensor) -> Tensor:
    """A group's values are all shifted up or all down. A negative scale makes them the same."""
    tops = blocks[..., 35::2]
    return _odd(tops >> 4 & 7) * (1 - 2 * int8s(tops >> 7))


def _iq1_m_scales(blocks: Tensor) -> Tensor:
    words = blocks[..., 48:].contiguous().view(torch.int16)
    return _odd((words[..., None] >> torch.tensor([0, 3, 6, 9]) & 7).to(torch.uint8))


_IQ2_VALUES = _with_signs(8, 25, 43)
_GRIDS = {
    "IQ1_S": _Grid((-7, 1, 9), 8, _iq1_s_scales),
    "IQ1_M": _Grid(_with_signs(1, 7, 9), 8, _iq1_m_scales),
    "IQ2_XXS": _Grid(_IQ2_VALUES, 8, lambda blocks: _odd(blocks[..., 9::8] >> 4)),
    "IQ2_XS": _Grid(_IQ2_VALUES, 8, _last_nibbles(8)),
    "IQ2_S": _Grid(_IQ2_VALUES, 8, _last_nibbles(8)),
    "IQ3_XXS": _Grid(_with_signs(*range(4, 60, 8), 62), 4, lambda b: _odd(b[..., 69::4] >> 4)),
    "IQ3_S": _Grid(_with_signs(*range(1, 16, 2)), 1, _last_nibbles(4)),
}


def _take_floats(name: str, blocks: Tensor) -> Tensor:
    """Returns the bytes of each block's float, and writes a 1 in its place."""
    if name != "IQ1_M":
        given = blocks[..., :2].clone()
        blocks[..., :2] = _ONE
        return given
    tops = blocks[..., 49::2]  # each has four of the float's bits above those of the scales
    given = tops[..., ::2] >> 4 | tops[..., 1::2] & 0xF0
    tops.bitwise_and_(15).bitwise_or_(bit_fields(_ONE, run=1, width=4) << 4)
    return given


def _decode(name: str, blocks: Tensor) -> BlockWeight:
    grid = _GRIDS[name]
    blocks = blocks.clone()
    block_scales = float16s(_take_floats(name, blocks), 0)
    group_scales = grid.group_scales(blocks)
    decoded = gguf.dequantize(blocks.flatten(1).numpy(), gguf.GGMLQuantizationType[name])
    groups = torch.from_numpy(decoded).view(*group_scales.shape, -1)
    values = groups.mul_(grid.divisor).div_(group_scales[..., None])
    codes = torch.bucketize(values, torch.tensor(grid.values).float(), out_int32=True)

    kind = Codes(str((len(grid.values) - 1).bit_length()))
    format = BlockFormat(kind, groups.shape[-1], _BLOCK, table=grid.values)
    weight = block_weight(
        codes.to(torch.uint8), format, block_scales=block_scales, group_scales=group_scales
    )
    weight.scales.row_scales.div_(grid.divisor)
    return weight


GRID_TYPES = {
    int(kind): TensorType(kind.name, *sizes, functools.partial(_decode, kind.name))
    for kind, sizes in gguf.GGML_QUANT_SIZES.items()
    if kind.name in _GRIDS
}
