"""GGUF's types of tensor, and how their blocks become our codes and scales. No value changes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from microengine_kernels.bit_fields import PackedCodes, Plane, bit_fields
from microengine_kernels.blocks import (
    BlockFormat,
    BlockScales,
    BlockWeight,
    Codes,
    powers_of_two,
)

from ..source import Stored

_SMALL = 32  # weights in a block of the plain types
_LARGE = 256  # and of the K types
_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TERNARY = BlockFormat(Codes.BITS2, _LARGE, _LARGE, offset=1)


class TensorType(NamedTuple):
    name: str
    block_weights: int
    block_bytes: int
    decode: Callable[[Tensor], Stored]  # takes uint8 [rows, blocks, block_bytes]
    dense_dtype: torch.dtype | None = None  # of what it decodes to, unless that has blocks

    @property
    def is_quantized(self) -> bool:
        return self.block_weights > 1


def tensor_type(number: int) -> TensorType | None:
    """Returns the type with this number, or None if there is no decoder for it.

    Raises ImportError if it takes the `gguf` package to tell, and that is not installed.
    """
    if number in _TYPES:
        return _TYPES[number]
    from .grid_types import GRID_TYPES

    return GRID_TYPES.get(number)


def _dense(name: str, dtype: torch.dtype) -> TensorType:
    return TensorType(name, 1, dtype.itemsize, lambda raw: raw.flatten(1).view(dtype), dtype)


def float16s(blocks: Tensor, start: int) -> Tensor:
    """Returns the float16 that each block has at an even byte."""
    return blocks.view(torch.float16)[..., start // 2].contiguous()


def int8s(field: Tensor) -> Tensor:
    return field.flatten(1).view(torch.int8)


def block_weight(
    codes: Tensor | PackedCodes, format: BlockFormat, **factors: Tensor
) -> BlockWeight:
    scales = BlockScales(torch.ones(codes.shape[0], dtype=torch.float32), **factors)
    if isinstance(codes, Tensor):
        codes = codes.flatten(1)
    # These files are made for such inputs, which llama.cpp always uses.
    return BlockWeight(codes, format._replace(byte_inputs=True), scales)


def _nibbles(blocks: Tensor, start: int, block_weights: int = _SMALL) -> PackedCodes:
    return PackedCodes(blocks, block_weights, (Plane(start, run=16, width=4),))


def _five_bit_codes(high: Tensor, low: Tensor) -> Tensor:
    """Bit i of `high` is the fifth bit of code i."""
    spread = [sum((byte >> i & 1) << 8 * i + 4 for i in range(8)) for byte in range(256)]
    return bit_fields(low, run=16, width=4) | torch.tensor(spread)[high.int()].view(torch.uint8)


def _q8_0(blocks: Tensor) -> BlockWeight:
    codes = PackedCodes(blocks, _SMALL, (Plane(2, run=32, width=8),), flipped=128)
    format = BlockFormat(Codes.BITS8, _SMALL, _SMALL, offset=128)
    return block_weight(codes, format, block_scales=float16s(blocks, 0))


def _q4_0(blocks: Tensor) -> BlockWeight:
    format = BlockFormat(Codes.BITS4, _SMALL, _SMALL, offset=8)
    return block_weight(_nibbles(blocks, 2), format, block_scales=float16s(blocks, 0))


def _q4_1(blocks: Tensor) -> BlockWeight:
    format = BlockFormat(Codes.BITS4, _SMALL, _SMALL)
    factors = {"block_scales": float16s(blocks, 0), "block_mins": -float16s(blocks, 2)}
    return block_weight(_nibbles(blocks, 4), format, **factors)


def _q5_0(blocks: Tensor) -> BlockWeight:
    codes = _five_bit_codes(blocks[..., 2:6], blocks[..., 6:])
    format = BlockFormat(Codes.BITS5, _SMALL, _SMALL, offset=16)
    return block_weight(codes, format, block_scales=float16s(blocks, 0))


def _q5_1(blocks: Tensor) -> BlockWeight:
    codes = _five_bit_codes(blocks[..., 4:8], blocks[..., 8:])
    factors = {"block_scales": float16s(blocks, 0), "block_mins": -float16s(blocks, 2)}
    return block_weight(codes, BlockFormat(Codes.BITS5, _SMALL, _SMALL), **factors)


def _mxfp4(blocks: Tensor) -> BlockWeight:
    halved = powers_of_two(blocks[..., 0], shift=-1)  # since the values are doubled
    format = BlockFormat(Codes.E2M1, _SMALL, _SMALL)
    return block_weight(_nibbles(blocks, 1), format, block_scales=halved)


def _k_factors(blocks: Tensor) -> dict[str, Tensor]:
    """Reads the 16 bytes that start a block of Q4_K or Q5_K.

    Eight groups each have a 6-bit scale and minimum. Those of the last four keep their top two bits
    above those of the first four, and share a byte for the rest.
    """
    head = blocks.view(torch.int32)[..., :4].contiguous()  # four bytes are worked on at once
    _, first_scales, first_mins, shared = head.unbind(-1)

    def six_bits(first: Tensor, low_of_last: Tensor) -> Tensor:
        last = low_of_last & 0x0F0F0F0F | first >> 2 & 0x30303030
        return int8s(torch.stack([first & 0x3F3F3F3F, last], dim=-1))

    return {
        "block_scales": float16s(head, 0),
        "block_mins": float16s(head, 2),
        "group_scales": six_bits(first_scales, shared),
        "group_mins": six_bits(first_mins, shared >> 4),
    }


def _q2_k(blocks: Tensor) -> BlockWeight:
    return block_weight(
        PackedCodes(blocks, _LARGE, (Plane(16, run=32, width=2),)),
        BlockFormat(Codes.BITS2, 16, _LARGE),
        block_scales=float16s(blocks, 80),
        block_mins=float16s(blocks, 82),
        group_scales=int8s(blocks[..., :16] & 15),
        group_mins=int8s(blocks[..., :16] >> 4),
    )


def _q3_k(blocks: Tensor) -> BlockWeight:
    low = bit_fields(blocks[..., 96:104], run=8, width=4)
    high = bit_fields(blocks[..., 104:108], run=4, width=2)
    return block_weight(
        PackedCodes(blocks, _LARGE, (Plane(32, run=32, width=2), Plane(0, run=32, width=1))),
        BlockFormat(Codes.BITS3, 16, _LARGE, offset=4),
        block_scales=float16s(blocks, 108),
        group_scales=int8s(low | high << 4) - 32,
    )


def _q4_k(blocks: Tensor) -> BlockWeight:
    codes = PackedCodes(blocks, _LARGE, (Plane(16, run=32, width=4),))
    return block_weight(codes, BlockFormat(Codes.BITS4, _SMALL, _LARGE), **_k_factors(blocks))


def _q5_k(blocks: Tensor) -> BlockWeight:
    codes = PackedCodes(blocks, _LARGE, (Plane(48, run=32, width=4), Plane(16, run=32, width=1)))
    return block_weight(codes, BlockFormat(Codes.BITS5, _SMALL, _LARGE), **_k_factors(blocks))


def _q6_k(blocks: Tensor) -> BlockWeight:
    return block_weight(
        PackedCodes(blocks, _LARGE, (Plane(0, run=64, width=4), Plane(128, run=32, width=2))),
        BlockFormat(Codes.BITS6, 16, _LARGE, offset=32),
        block_scales=float16s(blocks, 208),
        group_scales=int8s(blocks[..., 192:208]),
    )


def _iq4_nl(blocks: Tensor) -> BlockWeight:
    format = BlockFormat(Codes.BITS4, _SMALL, _SMALL, table=_IQ4_VALUES)
    return block_weight(_nibbles(blocks, 2), format, block_scales=float16s(blocks, 0))


def _iq4_xs(blocks: Tensor) -> BlockWeight:
    high = bit_fields(blocks[..., 2:4], run=1, width=2)
    low = bit_fields(blocks[..., 4:8], run=1, width=4)
    return block_weight(
        _nibbles(blocks, 8, _LARGE),
        BlockFormat(Codes.BITS4, _SMALL, _LARGE, table=_IQ4_VALUES),
        block_scales=float16s(blocks, 0),
        group_scales=int8s(low | high << 4) - 32,
    )


def _tq1_0(blocks: Tensor) -> BlockWeight:
    """A byte is a fraction whose first digits in base 3 are codes."""
    runs = blocks[..., :52].split([32, 16, 4], dim=-1)
    digits = [
        run * 3**place for run, count in zip(runs, (5, 5, 4), strict=True) for place in range(count)
    ]
    codes = (torch.cat(digits, dim=-1).short() * 3 >> 8).to(torch.uint8)
    return block_weight(codes, _TERNARY, block_scales=float16s(blocks, 52))


def _tq2_0(blocks: Tensor) -> BlockWeight:
    codes = PackedCodes(blocks, _LARGE, (Plane(0, run=32, width=2),))
    return block_weight(codes, _TERNARY, block_scales=float16s(blocks, 64))


def _nvfp4(blocks: Tensor) -> BlockWeight:
    scales, low = blocks.split([4, 32], dim=-1)
    # A scale is an E4M3 with no sign, in which NaN's code stands for 0.
    sizes = (scales.flatten(1) & 127).view(torch.float8_e4m3fn).float()
    halved = sizes.nan_to_num(480).masked_fill(scales.flatten(1) == 127, 0).bfloat16() / 2
    return block_weight(
        bit_fields(low, run=8, width=4), BlockFormat(Codes.E2M1, 16, 16), block_scales=halved
    )


_TYPES = {
    0: _dense("F32", torch.float32),
    1: _dense("F16", torch.float16),
    30: _dense("BF16", torch.bfloat16),
    2: TensorType("Q4_0", _SMALL, 18, _q4_0),
    3: TensorType("Q4_1", _SMALL, 20, _q4_1),
    6: TensorType("Q5_0", _SMALL, 22, _q5_0),
    7: TensorType("Q5_1", _SMALL, 24, _q5_1),
    8: TensorType("Q8_0", _SMALL, 34, _q8_0),
    10: TensorType("Q2_K", _LARGE, 84, _q2_k),
    11: TensorType("Q3_K", _LARGE, 110, _q3_k),
    12: TensorType("Q4_K", _LARGE, 144, _q4_k),
    13: TensorType("Q5_K", _LARGE, 176, _q5_k),
    14: TensorType("Q6_K", _LARGE, 210, _q6_k),
    20: TensorType("IQ4_NL", _SMALL, 18, _iq4_nl),
    23: TensorType("IQ4_XS", _LARGE, 136, _iq4_xs),
    34: TensorType("TQ1_0", _LARGE, 54, _tq1_0),
    35: TensorType("TQ2_0", _LARGE, 66, _tq2_0),
    39: TensorType("MXFP4", _SMALL, 17, _mxfp4),
    40: TensorType("NVFP4", 64, 36, _nvfp4),
}
