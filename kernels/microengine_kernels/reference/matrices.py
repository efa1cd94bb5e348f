"""Matrices as row-major tensors, which is how the references and the Triton kernels keep them."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..blocks import GROUP_MULTIPLE, BlockFormat, BlockScales, BlockWeight, dequantize
from ..formats import Weight, runs_of_one_kind, split_scales

STEP_INPUTS = 128  # a row of codes is padded to a multiple of this, which a kernel takes at a time
WORD_BITS = 16
_WEIGHTS_AT_ONCE = 1 << 26  # that are decoded for a product, so that no large copy is made


class PackedBlocks(NamedTuple):
    """What a matrix that is quantised in blocks has beside the low bits of its codes."""

    format: BlockFormat
    inputs: int
    scales: BlockScales
    high_bits: Tensor | None  # for codes of 3, 5 or 6 bits


class RowMatrix(NamedTuple):
    """A linear layer's weights in one format: their own type, int8, or blocks.

    In a stack of matrices, each tensor has one more dimension at its front. A gated matrix has its
    gate and up channels in turn, so that a tile of products holds both of each pair.
    """

    stored: Tensor  # [channels, inputs]; with blocks, the codes' low bits, as `_pack_bits` says
    scales: Tensor | None  # [channels], if `stored` is int8
    dtype: torch.dtype  # of the inputs, and of a bare product
    bias: Tensor | None
    gated: bool
    blocks: PackedBlocks | None = None

    @classmethod
    def parts_of(
        cls, weights: Sequence[Weight], bias: Tensor | None, gated: bool, device: torch.device
    ) -> list["RowMatrix"]:
        """Returns a matrix for each run of weights of one kind. Their outputs lie side by side."""
        parts = [_joined(*run, gated) for run in runs_of_one_kind(weights, bias, gated)]
        parts = [part.map(lambda tensor: tensor.to(device)) for part in parts]
        return [part.map(in_turn) for part in parts] if gated else parts

    @classmethod
    def stack(cls, matrices: Sequence["RowMatrix"]) -> "RowMatrix":
        columns = zip(*(matrix._tensors() for matrix in matrices), strict=True)
        stacked = {id(tensors[0]): torch.stack(tensors) for tensors in columns}
        return matrices[0].map(lambda tensor: stacked[id(tensor)])

    @property
    def inputs(self) -> int:
        return self.blocks.inputs if self.blocks else self.stored.shape[-1]

    @property
    def is_quantized(self) -> bool:
        return self.blocks is not None or self.scales is not None

    @property
    def weight(self) -> Tensor:
        """The weights in `dtype`, or in float32 if they have blocks, so that none is rounded."""
        if self.blocks:
            return dequantize(self._codes(self.blocks), self.blocks.format, self.blocks.scales)
        if self.scales is None:
            return self.stored
        return (self.stored * self.scales[..., None]).to(self.dtype)

    def map(self, change: Callable[[Tensor], Tensor]) -> "RowMatrix":
        """Applies a function to each of its tensors."""

        def if_given(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else change(tensor)

        blocks = self.blocks
        if blocks:
            scales = blocks.scales.map(change)
            blocks = blocks._replace(scales=scales, high_bits=if_given(blocks.high_bits))
        return self._replace(
            stored=change(self.stored),
            scales=if_given(self.scales),
            bias=if_given(self.bias),
            blocks=blocks,
        )

    def select(self, indices: Tensor) -> "RowMatrix":
        """Returns a copy of some of a stack's matrices, or of some of one matrix's channels."""
        return self.map(lambda tensor: tensor.index_select(0, indices))

    def multiply(self, x: Tensor) -> Tensor:
        """Returns `x @ weight.T + bias`. For a stack, `x` is `[matrices, rows, inputs]`."""
        count = math.ceil(self.stored.shape[:-1].numel() * self.inputs / _WEIGHTS_AT_ONCE)
        if count > 1 and self.is_quantized and self.stored.dim() == 2:
            channels = torch.arange(len(self.stored), device=self.stored.device)
            return torch.cat([self.select(some).multiply(x) for some in channels.chunk(count)], 1)
        weight = self.weight
        products = x.to(weight.dtype) @ weight.mT
        if self.bias is None:
            return products
        return products + self.bias[..., None, :]

    def _tensors(self) -> list[Tensor]:
        tensors = [self.stored, self.scales, self.bias]
        if self.blocks:
            tensors += [self.blocks.high_bits, *self.blocks.scales]
        return [tensor for tensor in tensors if tensor is not None]

    def _codes(self, blocks: PackedBlocks) -> Tensor:
        kind = blocks.format.codes
        depth = slice_inputs(blocks.format)
        codes = _unpack_bits(self.stored, kind.low_bits, depth)[..., : blocks.inputs]
        if blocks.high_bits is not None:
            high = _unpack_bits(blocks.high_bits, kind.bits - kind.low_bits, depth)
            codes |= high[..., : blocks.inputs] << kind.low_bits
        return codes


def in_turn(halves: Tensor) -> Tensor:
    """Interleaves the rows of a tensor's first half with those of its second."""
    return torch.stack(halves.chunk(2), dim=1).flatten(0, 1)


def slice_inputs(format: BlockFormat) -> int:
    """Returns how many inputs one product of a kernel takes. They share their scales."""
    return math.gcd(format.group, GROUP_MULTIPLE)


def _joined(weights: Sequence[Weight], bias: Tensor | None, gated: bool) -> RowMatrix:
    if bias is not None:
        bias = bias.float()
    dtype = weights[0].dtype
    blocks = [weight for weight in weights if isinstance(weight, BlockWeight)]
    if not blocks:
        parts, scales = split_scales(weights)
        return RowMatrix(torch.cat(parts), scales, dtype, bias, gated)

    format = blocks[0].format
    inputs = blocks[0].shape[1]
    depth = slice_inputs(format)
    codes = torch.cat([each.codes for each in blocks])
    high_bits = None
    low_bits = format.codes.low_bits
    if format.codes.bits > low_bits:
        high_bits = _pack_bits(codes >> low_bits, format.codes.bits - low_bits, depth)
    codes = _pack_bits(codes, low_bits, depth)
    joined = BlockScales.join([each.scales for each in blocks], torch.cat)
    return RowMatrix(
        codes, None, dtype, bias, gated, PackedBlocks(format, inputs, joined, high_bits)
    )


def _pack_bits(values: Tensor, width: int, depth: int) -> Tensor:
    """Packs the low `width` bits of each byte of a row into int16 words.

    A run of `depth` words holds several slices of `depth` codes, with the first in the lowest bits.
    So one shift of the run gives a whole slice, and no code moves between a kernel's threads.
    """
    per_word = WORD_BITS // width
    padding = -values.shape[-1] % max(STEP_INPUTS, per_word * depth)
    slices = functional.pad(values & 2**width - 1, (0, padding)).unflatten(
        -1, (-1, per_word, depth)
    )
    words = torch.zeros_like(slices[..., 0, :], dtype=torch.int16)
    for index, codes in enumerate(slices.unbind(-2)):
        words |= codes.short() << index * width
    return words.flatten(-2).contiguous()


def _unpack_bits(words: Tensor, width: int, depth: int) -> Tensor:
    runs = words.unflatten(-1, (-1, depth))
    slices = [(runs >> shift & 2**width - 1).byte() for shift in range(0, WORD_BITS, width)]
    return torch.stack(slices, dim=-2).flatten(-3)
