"""The forms whose codes are stored as bytes: FP8, int8, MXFP4 and NVFP4."""

import math

import torch
from torch import Tensor

from microengine_kernels.blocks import (
    BlockFormat,
    BlockScales,
    BlockWeight,
    Codes,
    nibbles,
    powers_of_two,
)

from .matrix import FLOATS, StoredMatrix, integer_weight

MX_GROUP = 32
_NV_GROUP = 16
_EXPONENTS = ("U8", "F8_E8M0")
_E4M3 = "F8_E4M3"
_INT8_OFFSET = 128


def mxfp4_weight(packed: Tensor, exponents: Tensor) -> BlockWeight:
    """Takes `[outputs, inputs / 2]` pairs of codes, and an exponent for each group."""
    halved = powers_of_two(exponents.view(torch.uint8), shift=-1)  # since the values are doubled
    scales = BlockScales(torch.ones(len(packed), dtype=torch.float32), halved)
    return BlockWeight(nibbles(packed), BlockFormat(Codes.E2M1, MX_GROUP, MX_GROUP), scales)


class ScaledBytes(StoredMatrix):
    """Is FP8 or int8, with a scale for the matrix, for each row, or for each group or block."""

    def check(self) -> None:
        self.expect("weight", [_E4M3, "I8"], self.outputs, self.inputs)
        # The first is multiplied by too, in spite of its name.
        self.scale = "weight_scale_inv" if self.has("weight_scale_inv") else "weight_scale"
        shape = self.shape(self.scale)
        self.expect(self.scale, FLOATS + _EXPONENTS, *shape[:2])
        self.grid = [*shape, 1, 1][:2]
        self.rows_per_scale = self.span(self.scale, self.grid[0], self.outputs)
        self.group = self.group_size(self.scale, self.grid[1])
        self.has_zeros = self.type("weight") == "I8" and self.has("weight_zero_point")
        if self.has_zeros:
            self.expect("weight_zero_point", ["I8"], *shape)
        self.check_groups_are_in_order("weight_g_idx", self.group)

    def read(self) -> BlockWeight:
        codes = self.load("weight").view(torch.uint8)
        scales = self.load(self.scale)
        if self.type(self.scale) in _EXPONENTS:
            scales = powers_of_two(scales.reshape(-1).view(torch.uint8))
        scales = self._for_each_row(scales)
        if self.type("weight") == _E4M3:
            factors = BlockScales(torch.ones(self.outputs, dtype=torch.float32), scales)
            return BlockWeight(codes, BlockFormat(Codes.E4M3, self.group, self.group), factors)

        zeros = None
        if self.has_zeros:
            zeros = self._for_each_row(self.load("weight_zero_point")).int() + _INT8_OFFSET
        return integer_weight(codes ^ _INT8_OFFSET, 8, self.group, scales, zeros)

    def _for_each_row(self, grid: Tensor) -> Tensor:
        return grid.view(self.grid)[torch.arange(self.outputs) // self.rows_per_scale]


class Float4(StoredMatrix):
    """Is NVFP4 from ModelOpt or compressed-tensors, or the latter's MXFP4."""

    def check(self) -> None:
        self.codes = "weight_packed" if self.has("weight_packed") else "weight"
        self.expect(self.codes, ["U8"], self.outputs, math.ceil(self.inputs / 2))
        self.is_mx = self.type("weight_scale") in _EXPONENTS
        if self.is_mx:
            self.expect("weight_scale", _EXPONENTS, self.outputs, math.ceil(self.inputs / MX_GROUP))
            return
        self.expect("weight_scale", [_E4M3], self.outputs, math.ceil(self.inputs / _NV_GROUP))
        self.overall = "weight_scale_2" if self.has("weight_scale_2") else "weight_global_scale"
        self.expect(self.overall, FLOATS, *[1] * len(self.shape(self.overall)))

    def read(self) -> BlockWeight:
        packed = self.load(self.codes)
        scales = self.load("weight_scale")
        if self.is_mx:
            return mxfp4_weight(packed, scales)

        overall = self.load(self.overall).item()
        if self.overall == "weight_global_scale":  # the two dialects store each other's reciprocal
            overall = 1 / overall if overall else math.inf
        halved = torch.full((self.outputs,), overall / 2, dtype=torch.float32)
        format = BlockFormat(Codes.E2M1, _NV_GROUP, _NV_GROUP)
        return BlockWeight(nibbles(packed), format, BlockScales(halved, scales.bfloat16()))
