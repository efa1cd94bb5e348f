"""One lossless form for every matrix that is quantised in blocks: GGUF's, AWQ, GPTQ, FP8 and FP4.

A row's inputs are cut into blocks, and a block into groups. A weight is

    (value(code) * group_scale * block_scale - group_min * block_min) * row_scale

A format leaves out the parts that it has no use for, and keeps the others as narrow as its file.
"""

import dataclasses
import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .bit_fields import PackedCodes

SMALLEST_GROUP = 16
GROUP_MULTIPLE = 32  # of every larger group
E2M1_VALUES = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # doubled, to be integers


class Codes(enum.Enum):
    """What a code is: an unsigned integer of some bits, less the format's offset, or a float."""

    BITS2 = "2"
    BITS3 = "3"
    BITS4 = "4"
    BITS5 = "5"
    BITS6 = "6"
    BITS8 = "8"
    E2M1 = "e2m1"  # which stands for its entry in E2M1_VALUES
    E4M3 = "e4m3"

    @property
    def bits(self) -> int:
        return {"e2m1": 4, "e4m3": 8}.get(self.value) or int(self.value)

    @property
    def low_bits(self) -> int:
        """How many bits are packed together. It is a power of two, as is the number of the rest."""
        return 1 << self.bits.bit_length() - 1


class BlockFormat(NamedTuple):
    codes: Codes
    group: int  # inputs; at most 32 if groups have scales
    block: int  # a multiple of `group`; a row's last may be short
    offset: int = 0  # which is 0 if there are minimums
    byte_inputs: bool = False  # whether a CPU may round its inputs to one byte, and not to two
    table: tuple[int, ...] = ()  # the int8 that each code of up to 4 bits stands for, if not itself

    @property
    def values(self) -> tuple[int, ...]:
        """What each code stands for, if that takes a table. There is then no offset."""
        return E2M1_VALUES if self.codes is Codes.E2M1 else self.table


class BlockScales(NamedTuple):
    """The factors of the formula. One that is None counts as 1, but no `block_mins` means 0."""

    row_scales: Tensor  # float32 [outputs]
    block_scales: Tensor  # [outputs, blocks], of a floating-point type
    block_mins: Tensor | None = None  # of the same type; it may be the same tensor
    group_scales: Tensor | None = None  # int8 [outputs, groups]
    group_mins: Tensor | None = None  # likewise

    @property
    def shares_scales(self) -> bool:
        """Whether a group's minimum is a zero point, which counts in the units of its codes."""
        return self.block_mins is self.block_scales

    def map(self, change: Callable[[Tensor], Tensor]) -> "BlockScales":
        """Applies a function to each tensor, once."""
        changed = {id(tensor): change(tensor) for tensor in self if tensor is not None}
        return BlockScales._make(changed.get(id(tensor)) for tensor in self)

    @classmethod
    def join(
        cls, parts: list["BlockScales"], how: Callable[[list[Tensor]], Tensor]
    ) -> "BlockScales":
        """Joins each tensor of several matrices, which have the same ones."""
        joined = {}
        for tensors in zip(*parts, strict=True):
            if tensors[0] is not None:
                joined[id(tensors[0])] = how(list(tensors))
        return cls._make(joined.get(id(tensor)) for tensor in parts[0])


@dataclass(frozen=True)
class BlockWeight:
    """A quantised matrix on its way to a backend."""

    stored: Tensor | PackedCodes
    format: BlockFormat
    scales: BlockScales
    dtype: torch.dtype = torch.float32  # of the inputs that a GPU multiplies it by

    @property
    def codes(self) -> Tensor:
        """A whole byte for each code, as uint8 `[outputs, inputs]`."""
        return self.stored if isinstance(self.stored, Tensor) else self.stored.unpack()

    @property
    def shape(self) -> torch.Size:
        return self.stored.shape

    @property
    def nbytes(self) -> int:
        """What it takes once its codes are packed."""
        tensors = {id(tensor): tensor for tensor in self.scales if tensor is not None}
        scale_bytes = sum(tensor.nbytes for tensor in tensors.values())
        return self.shape.numel() * self.format.codes.bits // 8 + scale_bytes

    @property
    def kind(self) -> object:
        """Matrices of equal kinds can be joined into one."""
        dtypes = [None if tensor is None else tensor.dtype for tensor in self.scales]
        return self.format, *dtypes, self.scales.shares_scales

    def dequantize(self) -> Tensor:
        """Returns the weights in float32."""
        return dequantize(self.codes, self.format, self.scales)

    def rows(self, which: slice | Tensor) -> "BlockWeight":
        scales = self.scales.map(lambda tensor: tensor[which])
        stored = self.stored[which] if isinstance(self.stored, Tensor) else self.stored.rows(which)
        return dataclasses.replace(self, stored=stored, scales=scales)

    def padded(self, num_rows: int) -> "BlockWeight":
        """Returns it with rows of zeros after its own."""
        if num_rows == self.shape[0]:
            return self

        def pad(tensor: Tensor) -> Tensor:
            return torch.cat([tensor, tensor.new_zeros(num_rows - len(tensor), *tensor.shape[1:])])

        return dataclasses.replace(self, stored=pad(self.codes), scales=self.scales.map(pad))

    def columns(self, which: slice | Tensor) -> "BlockWeight | Tensor":
        """Returns some inputs. Groups and blocks are split where that is needed to keep them whole.

        Inputs that do not come in runs of the smallest group are returned in float32.
        """
        everything = torch.arange(self.shape[1])
        inputs = everything[which]
        if torch.equal(inputs, everything):
            return self
        # Every run of neighbouring inputs starts at a multiple of this, both here and there.
        starts = torch.cat([everything[:1], 1 + (inputs.diff() != 1).nonzero()[:, 0]])
        step = math.gcd(*starts.tolist(), *inputs[starts].tolist())
        group = math.gcd(step, self.format.group)
        block = math.gcd(step, self.format.block)
        if group % SMALLEST_GROUP:
            return self.dequantize()[:, which]
        if group % GROUP_MULTIPLE:
            group = SMALLEST_GROUP

        old = self.format
        by_group = inputs[::group] // old.group
        by_block = inputs[::block] // old.block

        def take(tensor: Tensor) -> Tensor:
            if tensor.dim() == 1:
                return tensor
            return tensor[:, by_group if tensor.dtype == torch.int8 else by_block]

        format = old._replace(group=group, block=block)
        return BlockWeight(self.codes[:, which], format, self.scales.map(take), self.dtype)


def nibbles(packed: Tensor) -> Tensor:
    """Unpacks the last dimension. Each byte gives its low half, and then its high one."""
    wide = packed.to(torch.int16)
    return wide.bitwise_or_(wide << 4).bitwise_and_(0x0F0F).contiguous().view(torch.uint8)


def powers_of_two(exponents: Tensor, shift: int = 0) -> Tensor:
    """Returns 2 ** (exponents - 127 + shift) in bfloat16, which has all of E8M0's range."""
    table = torch.tensor([2.0 ** (each - 127 + shift) for each in range(256)], dtype=torch.bfloat16)
    return table[exponents.int()]


def look_up(values: tuple[int, ...], codes: Tensor) -> Tensor:
    """Returns each code's value. It sends no table to the device, so a CUDA graph can hold it."""
    found = torch.zeros_like(codes, dtype=torch.int8)
    for code, value in enumerate(values):
        found.masked_fill_(codes == code, value)
    return found


def dequantize(codes: Tensor, format: BlockFormat, scales: BlockScales) -> Tensor:
    """Returns float32 weights. The tensors may have further dimensions at their front."""
    if format.codes is Codes.E4M3:
        values = codes.view(torch.float8_e4m3fn).float()
    elif format.values:
        values = look_up(format.values, codes).float()
    else:
        values = codes.float() - format.offset

    def for_each_input(of_blocks: Tensor, of_groups: Tensor | None) -> Tensor:
        num_groups = math.ceil(codes.shape[-1] / format.group)
        factors = _repeat(of_blocks.float(), format.block // format.group, num_groups)
        if of_groups is not None:
            factors = factors * of_groups
        return _repeat(factors, format.group, codes.shape[-1])

    values *= for_each_input(scales.block_scales, scales.group_scales)
    if scales.block_mins is not None:
        values -= for_each_input(scales.block_mins, scales.group_mins)
    return values.mul_(scales.row_scales[..., None])


def _repeat(x: Tensor, times: int, length: int) -> Tensor:
    """Repeats each entry of the last dimension, and cuts that to a length."""
    return x[..., None].expand(*x.shape, times).flatten(-2)[..., :length]
