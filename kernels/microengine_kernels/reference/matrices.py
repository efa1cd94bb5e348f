"""Matrices as row-major tensors, which is how the references and the Triton kernels keep them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..blocks import BlockFormat, BlockScales, BlockWeight, dequantize
from ..formats import Weight, runs_of_one_kind, split_scales

CODE_PADDING = 32  # a row of codes is padded to a multiple of this


class PackedBlocks(NamedTuple):
    """What a matrix that is quantised in blocks has beside the low bits of its codes."""

    format: BlockFormat
    inputs: int
    scales: BlockScales
    high_bits: Tensor | None  # uint8, for codes of 3, 5 or 6 bits


class RowMatrix(NamedTuple):
    """A linear layer's weights in one format: their own type, int8, or blocks.

    In a stack of matrices, each tensor has one more dimension at its front.
    """

    stored: Tensor  # [channels, inputs]; with blocks, the codes' low bits, the first lowest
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
        return [part.map(lambda tensor: tensor.to(device)) for part in parts]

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
        codes = _unpack_bits(self.stored, kind.low_bits)
        if blocks.high_bits is not None:
            codes |= _unpack_bits(blocks.high_bits, kind.bits - kind.low_bits) << kind.low_bits
        return codes[..., : blocks.inputs]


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
    codes = functional.pad(torch.cat([each.codes for each in blocks]), (0, -inputs % CODE_PADDING))
    high_bits = None
    low_bits = format.codes.low_bits
    if format.codes.bits > low_bits:
        high_bits = _pack_bits(codes >> low_bits, format.codes.bits - low_bits)
    codes = _pack_bits(codes, low_bits)
    joined = BlockScales.join([each.scales for each in blocks], torch.cat)
    return RowMatrix(
        codes, None, dtype, bias, gated, PackedBlocks(format, inputs, joined, high_bits)
    )


def _pack_bits(values: Tensor, width: int) -> Tensor:
    """Packs the low `width` bits of each byte of a row, with the first lowest."""
    places = (values & 2**width - 1).unflatten(-1, (-1, 8 // width)).unbind(-1)
    packed: Tensor = places[0].contiguous()
    for index, place in enumerate(places[1:], start=1):
        packed |= place << index * width
    return packed


def _unpack_bits(packed: Tensor, width: int) -> Tensor:
    places = [packed >> shift & 2**width - 1 for shift in range(0, 8, width)]
    return torch.stack(places, dim=-1).flatten(-2)
