"""GGUF's types of tensor, and how their blocks become our codes and scales. No value changes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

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
_EVERY_BYTE = 0x0101010101010101


class TensorType(NamedTuple):
    name: str
    block_weights: int
    block_bytes: int
    decode: Callable[[Tensor], Stored]  # takes uint8 [rows, blocks, block_bytes]
    dense_dtype: torch.dtype | None = None  # of what it decodes to, unless that has blocks

    @property
    def is_quantized(self) -> bool:
        return self.block_weights > 1

    @property
    def is_widened(self) -> bool:
        return self.is_quantized and self.dense_dtype is not None


def tensor_type(number: int) -> TensorType | None:
    """Returns the type with this number, or None if there is no decoder for it.

    Raises ImportError if it takes the `gguf` package to tell, and that is not installed.
    """
    return _TYPES.get(number) or _widened(number)


def _widened(number: int) -> TensorType | None:
    import gguf

    try:
        kind = gguf.GGMLQuantizationType(number)
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        gguf.dequantize(torch.zeros(1, size, dtype=torch.uint8).numpy(), kind)
    except (ValueError, NotImplementedError):
        return None

    def decode(blocks: Tensor) -> Tensor:
        return torch.from_numpy(gguf.dequantize(blocks.flatten(1).numpy(), kind))

    return TensorType(kind.name, weights, size, decode, torch.float32)


def _dense(name: str, dtype: torch.dtype) -> TensorType:
    return TensorType(name, 1, dtype.itemsize, lambda raw: raw.flatten(1).view(dtype), dtype)


def _float16(field: Tensor) -> Tensor:
    return field.flatten(1).contiguous().view(torch.float16)


def _weight(codes: Tensor, format: BlockFormat, **factors: Tensor) -> BlockWeight:
    scales = BlockScales(torch.ones(len(codes), dtype=torch.float32), **factors)
    # These files are made for such inputs, which llama.cpp always uses.
    return BlockWeight(
        codes.flatten(1).view(torch.uint8), format._replace(byte_inputs=True), scales
    )


def _words(field: Tensor) -> Tensor:
    """Returns bytes eight at a time, which torch shifts and masks several times faster."""
    return field.clone(memory_format=torch.contiguous_format).view(torch.int64)


def _low_bits(packed: Tensor, run: int) -> Tensor:
    """Returns codes as words. Each run of bytes gives its low halves, and then its high ones."""
    runs: Tensor = _words(packed).unflatten(-1, (-1, 1, run // 8))
    halves = runs >> torch.tensor([[0], [4]])
    return halves.bitwise_and_(15 * _EVERY_BYTE).flatten(-3)


def _add_high_bits(codes: Tensor, packed: Tensor, width: int) -> Tensor:
    """Field j of each of a run of bytes goes above the low four bits of the j-th run of codes."""
    fields = _words(packed)[..., None, :] >> torch.arange(0, 8, width)[:, None]
    fields &= (2**width - 1) * _EVERY_BYTE
    return codes.add_(fields.flatten(-2), alpha=16)


def _five_bit_codes(high: Tensor, low: Tensor) -> Tensor:
    """Bit i of `high` is the fifth bit of code i."""
    spread = [sum((byte >> i & 1) << 8 * i + 4 for i in range(8)) for byte in range(256)]
    return _low_bits(low, run=16).add_(torch.tensor(spread)[high.int()])


def _q8_0(blocks: Tensor) -> BlockWeight:
    scale, signed = blocks.split([2, 32], dim=-1)
    format = BlockFormat(Codes.BITS8, _SMALL, _SMALL, offset=128)
    return _weight(signed ^ 128, format, block_scales=_float16(scale))


def _q4_0(blocks: Tensor) -> BlockWeight:
    scale, low = blocks.split([2, 16], dim=-1)
    format = BlockFormat(Codes.BITS4, _SMALL, _SMALL, offset=8)
    return _weight(_low_bits(low, run=16), format, block_scales=_float16(scale))


def _q4_1(blocks: Tensor) -> BlockWeight:
    scale, bias, low = blocks.split([2, 2, 16], dim=-1)
    format = BlockFormat(Codes.BITS4, _SMALL, _SMALL)
    codes = _low_bits(low, run=16)
    return _weight(codes, format, block_scales=_float16(scale), block_mins=-_float16(bias))


def _q5_0(blocks: Tensor) -> BlockWeight:
    scale, high, low = blocks.split([2, 4, 16], dim=-1)
    format = BlockFormat(Codes.BITS5, _SMALL, _SMALL, offset=16)
    return _weight(_five_bit_codes(high, low), format, block_scales=_float16(scale))


def _q5_1(blocks: Tensor) -> BlockWeight:
    scale, bias, high, low = blocks.split([2, 2, 4, 16], dim=-1)
    format = BlockFormat(Codes.BITS5, _SMALL, _SMALL)
    codes = _five_bit_codes(high, low)
    return _weight(codes, format, block_scales=_float16(scale), block_mins=-_float16(bias))


def _mxfp4(blocks: Tensor) -> BlockWeight:
    exponent, low = blocks.split([1, 16], dim=-1)
    halved = powers_of_two(exponent.flatten(1), shift=-1)  # since the values are doubled
    format = BlockFormat(Codes.E2M1, _SMALL, _SMALL)
    return _weight(_low_bits(low, run=16), format, block_scales=halved)


def _k_factors(head: Tensor) -> dict[str, Tensor]:
    """Reads the 16 bytes that start a block of Q4_K or Q5_K.

    Eight groups each have a 6-bit scale and minimum. Those of the last four keep their top two bits
    above those of the first four, and share a byte for the rest.
    """
    scale, minimum, first_scales, first_mins, shared = head.split([2, 2, 4, 4, 4], dim=-1)

    def six_bits(first: Tensor, low_of_last: Tensor) -> Tensor:
        last = low_of_last | first >> 6 << 4
        return torch.cat([first & 63, last], dim=-1).flatten(1).view(torch.int8)

    return {
        "block_scales": _float16(scale),
        "block_mins": _float16(minimum),
        "group_scales": six_bits(first_scales, shared & 15),
        "group_mins": six_bits(first_mins, shared >> 4),
    }


def _q4_k(blocks: Tensor) -> BlockWeight:
    head, low = blocks.split([16, 128], dim=-1)
    format = BlockFormat(Codes.BITS4, _SMALL, _LARGE)
    return _weight(_low_bits(low, run=32), format, **_k_factors(head))


def _q5_k(blocks: Tensor) -> BlockWeight:
    head, high, low = blocks.split([16, 32, 128], dim=-1)
    codes = _add_high_bits(_low_bits(low, run=32), high, width=1)
    return _weight(codes, BlockFormat(Codes.BITS5, _SMALL, _LARGE), **_k_factors(head))


def _q6_k(blocks: Tensor) -> BlockWeight:
    low, high, groups, scale = blocks.split([128, 64, 16, 2], dim=-1)
    halves = _low_bits(low, run=64).unflatten(-1, (2, -1))
    codes = _add_high_bits(halves, high.unflatten(-1, (2, -1)), width=2)
    format = BlockFormat(Codes.BITS6, 16, _LARGE, offset=32)
    group_scales = groups.flatten(1).view(torch.int8)
    return _weight(codes, format, block_scales=_float16(scale), group_scales=group_scales)


_TYPES = {
    0: _dense("F32", torch.float32),
    1: _dense("F16", torch.float16),
    30: _dense("BF16", torch.bfloat16),
    2: TensorType("Q4_0", _SMALL, 18, _q4_0),
    3: TensorType("Q4_1", _SMALL, 20, _q4_1),
    6: TensorType("Q5_0", _SMALL, 22, _q5_0),
    7: TensorType("Q5_1", _SMALL, 24, _q5_1),
    8: TensorType("Q8_0", _SMALL, 34, _q8_0),
    12: TensorType("Q4_K", _LARGE, 144, _q4_k),
    13: TensorType("Q5_K", _LARGE, 176, _q5_k),
    14: TensorType("Q6_K", _LARGE, 210, _q6_k),
    39: TensorType("MXFP4", _SMALL, 17, _mxfp4),
}
