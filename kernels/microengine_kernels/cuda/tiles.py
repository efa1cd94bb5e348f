"""The tiles of the exact matmul: which exist, and which a matrix takes before any tuning."""

import bisect
from typing import NamedTuple

import torch
import triton

from ..reference.matrices import RowMatrix
from . import chain
from .chain import HOPPER, INTERPRETER, compute_capability

# A step takes the tile of the first bucket that holds its tokens, or else that of the last.
BUCKETS = (16, 32, 64, 128, 256, 512, 1024, 4096)

_ROUND_SIZE = 16  # Triton compiles another kernel for a size that is a multiple of this
_ENOUGH_PROGRAMS = 100  # to occupy most of a large GPU's multiprocessors


class Tile(NamedTuple):
    """The part of a product that one program computes, and how the program is compiled."""

    tokens: int
    channels: int
    depth: int  # how many inputs it takes at a time
    warps: int
    stages: int
    persistent: bool = False  # whether a program computes many tiles, which it loads by TMA

    def __str__(self) -> str:
        text = f"{self.tokens}x{self.channels}x{self.depth}"
        text += f", {self.warps} warps, {self.stages} stages"
        if self.persistent:
            text += ", persistent"
        return text


class Shape(NamedTuple):
    """All that decides which tiles suit a matrix."""

    channels: int  # a gated matrix has two for each output
    inputs: int
    dtype: torch.dtype
    gated: bool
    has_bias: bool

    @classmethod
    def of(cls, matrix: RowMatrix) -> "Shape":
        channels, inputs = matrix.stored.shape
        return cls(channels, inputs, matrix.dtype, matrix.gated, matrix.bias is not None)

    def __str__(self) -> str:
        text = f"{self.channels}x{self.inputs} {str(self.dtype).removeprefix('torch.')}"
        if self.gated:
            text += " gated"
        if self.has_bias:
            text += " with bias"
        return text


_HALF_BASE = Tile(tokens=64, channels=64, depth=64, warps=4, stages=4)
_FLOAT32_BASE = Tile(tokens=32, channels=64, depth=32, warps=8, stages=3)

# The default tiles, from the narrowest to the widest.
_HALF_DEFAULTS = (
    Tile(tokens=16, channels=16, depth=256, warps=2, stages=4),
    Tile(tokens=16, channels=32, depth=128, warps=4, stages=5),
    Tile(tokens=32, channels=32, depth=128, warps=4, stages=4),
    _HALF_BASE,
)
_FLOAT32_DEFAULTS = (Tile(tokens=16, channels=16, depth=64, warps=4, stages=3), _FLOAT32_BASE)
_WIDE_DEFAULT = Tile(tokens=128, channels=128, depth=64, warps=8, stages=3)
_HOPPER_DEFAULT = Tile(tokens=128, channels=256, depth=64, warps=8, stages=3, persistent=True)

# The tiles that only the tuner chooses.
_HALF_OTHERS = (
    Tile(tokens=16, channels=16, depth=512, warps=2, stages=3),
    Tile(tokens=16, channels=32, depth=256, warps=4, stages=4),
    Tile(tokens=16, channels=64, depth=128, warps=4, stages=4),
    Tile(tokens=32, channels=16, depth=256, warps=4, stages=4),
    Tile(tokens=32, channels=64, depth=128, warps=4, stages=4),
    Tile(tokens=64, channels=16, depth=128, warps=4, stages=4),
    Tile(tokens=64, channels=32, depth=128, warps=4, stages=4),
    Tile(tokens=64, channels=64, depth=128, warps=4, stages=4),
    Tile(tokens=64, channels=128, depth=64, warps=4, stages=4),
    Tile(tokens=128, channels=64, depth=64, warps=4, stages=5),
    Tile(tokens=128, channels=128, depth=64, warps=8, stages=5),
    Tile(tokens=128, channels=256, depth=64, warps=8, stages=3),
)
_FLOAT32_OTHERS = (
    Tile(tokens=16, channels=64, depth=32, warps=4, stages=4),
    Tile(tokens=64, channels=64, depth=16, warps=4, stages=3),
    Tile(tokens=128, channels=64, depth=16, warps=8, stages=3),
)
_PERSISTENT_TILES = (
    _HOPPER_DEFAULT,
    Tile(tokens=128, channels=256, depth=64, warps=8, stages=4, persistent=True),
    Tile(tokens=128, channels=128, depth=64, warps=8, stages=5, persistent=True),
    Tile(tokens=64, channels=128, depth=64, warps=4, stages=6, persistent=True),
)


def bucket_of(num_tokens: int) -> int:
    return BUCKETS[min(bisect.bisect_left(BUCKETS, num_tokens), len(BUCKETS) - 1)]


def base_tile(shape: Shape) -> Tile:
    """Returns the tile whose bits all others must give. It fits any GPU."""
    if shape.dtype == torch.float32:
        return _FLOAT32_BASE
    return _HALF_BASE


def default_tile(shape: Shape, bucket: int) -> Tile:
    """Returns the widest default tile that still gives the GPU enough programs."""
    if compute_capability() == INTERPRETER:  # NumPy adds in another order for each tile
        return base_tile(shape)

    narrowest, *wider = _defaults(shape)
    for tile in reversed(wider):
        num_programs = bucket // tile.tokens * triton.cdiv(shape.channels, tile.channels)
        if num_programs >= _ENOUGH_PROGRAMS:
            return tile
    return narrowest


def candidates(shape: Shape, bucket: int) -> list[Tile]:
    """Returns the tiles that the tuner may choose, with the defaults first."""
    tiles = _defaults(shape)
    if shape.dtype == torch.float32:
        tiles += _FLOAT32_OTHERS
    else:
        tiles += _HALF_OTHERS
    if _can_use_tma(shape):
        tiles += _PERSISTENT_TILES

    suitable = [tile for tile in tiles if tile.tokens <= bucket]
    return list(dict.fromkeys([default_tile(shape, bucket), base_tile(shape), *suitable]))


def _defaults(shape: Shape) -> list[Tile]:
    if shape.dtype == torch.float32:
        return list(_FLOAT32_DEFAULTS)

    tiles = list(_HALF_DEFAULTS)
    if _has_round_sizes(shape):
        tiles.append(_WIDE_DEFAULT)
    # Some later GPUs have too little shared memory for it.
    if _can_use_tma(shape) and compute_capability() == HOPPER:
        tiles.append(_HOPPER_DEFAULT)
    return tiles


def _has_round_sizes(shape: Shape) -> bool:
    """Returns whether rows move in whole vectors. If not, a wide tile runs out of registers."""
    outputs = shape.channels // 2 if shape.gated else shape.channels
    return shape.inputs % _ROUND_SIZE == 0 and outputs % _ROUND_SIZE == 0


def _can_use_tma(shape: Shape) -> bool:
    is_half = shape.dtype != torch.float32
    is_allowed = chain.EXPERIMENTAL and compute_capability() >= HOPPER
    return is_allowed and is_half and _has_round_sizes(shape)
