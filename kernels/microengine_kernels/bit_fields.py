"""Codes as a file packs them. The C++ kernels read these directly, and torch can unpack them."""

from typing import NamedTuple

import torch
from torch import Tensor

_EVERY_BYTE = 0x0101010101010101


def bit_fields(packed: Tensor, run: int, width: int) -> Tensor:
    """Each run of bytes gives the lowest `width` bits of each, then the next `width`, and so on."""
    runs: Tensor = packed.unflatten(-1, (-1, 1, run))
    mask = 2**width - 1
    if run % 8 == 0 and width < 8:  # torch shifts eight bytes at a time several times faster
        runs = runs.clone(memory_format=torch.contiguous_format).view(torch.int64)
        mask *= _EVERY_BYTE
    fields = runs >> torch.arange(0, 8, width, dtype=runs.dtype)[:, None]
    return fields.bitwise_and_(mask).flatten(-3).view(torch.uint8)


class Plane(NamedTuple):
    """Where a block has some bits of each of its codes, in the form of `bit_fields`."""

    start: int  # in bytes
    run: int  # a multiple of 16
    width: int


class PackedCodes(NamedTuple):
    blocks: Tensor  # uint8 [outputs, blocks, bytes]
    block_weights: int
    planes: tuple[Plane, ...]  # the low bits, and then any high bits
    flipped: int = 0  # the bits of each code that are stored inverted

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self.blocks), self.blocks.shape[1] * self.block_weights])

    def rows(self, which: slice | Tensor) -> "PackedCodes":
        return self._replace(blocks=self.blocks[which])

    def unpack(self) -> Tensor:
        """Returns a byte for each code."""
        low, *others = (
            bit_fields(self.blocks.narrow(-1, start, self.block_weights * width // 8), run, width)
            for start, run, width in self.planes
        )
        for high in others:
            low |= high << self.planes[0].width
        return low.bitwise_xor_(self.flipped).flatten(1)
