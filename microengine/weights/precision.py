"""Settles the number formats of a model's weights and of its KV cache."""

import dataclasses
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
from torch import Tensor

from microengine_kernels import Backend
from microengine_kernels.blocks import BlockWeight
from microengine_kernels.formats import Int8Weight, Weight
from microengine_kernels.rounding import quantize_int4

from ..config import EngineConfig

if TYPE_CHECKING:
    from .source import Source

_BYTES_PER_WEIGHT = {"int8": 1.0, "int4": 4.75 / 8}


class Precision(NamedTuple):
    """The `dtype` and `quantization` options, as they apply to one checkpoint."""

    dtype: torch.dtype  # of dense matrices, and of what a GPU multiplies quantised ones by
    quantization: Literal["int8", "int4"] | None = None
    float32_cache: bool = False
    as_stored: bool = False  # whether dense matrices keep their own types instead
    allows_bytes: bool = True  # as the inputs of matrices whose format is made for that
    has_outliers: bool = False  # whether bytes are too coarse for the inputs of the MLPs
    scheme: str | None = None  # that the checkpoint is already quantised by

    @classmethod
    def of(cls, config: EngineConfig, source: "Source") -> "Precision":
        is_auto = config.dtype == "auto"
        return cls(
            dtype=source.dtype if is_auto else getattr(torch, config.dtype),
            quantization=config.quantization,
            float32_cache=config.dtype == "float32",
            as_stored=is_auto and source.mixes_types,
            allows_bytes=config.dtype != "float32",
            scheme=source.quantization,
        )

    def convert(self, matrix: Tensor | BlockWeight) -> Weight:
        """Returns a stored matrix in the format that the engine will keep it in."""
        if isinstance(matrix, BlockWeight):
            return self._with_inputs(matrix, self.dtype)
        matrix = matrix.to(self._dtype_for(matrix.dtype)).contiguous()
        if self.quantization == "int8":
            return Int8Weight.quantize(matrix)
        if self.quantization == "int4":
            return self._with_inputs(quantize_int4(matrix), matrix.dtype)
        return matrix

    def bytes_per_weight(self, stored: torch.dtype) -> float:
        """Returns the room that `convert` gives each weight of a dense matrix."""
        if self.quantization:
            return _BYTES_PER_WEIGHT[self.quantization]
        return self._dtype_for(stored).itemsize

    def rounded(self, scale: float) -> float:
        """Rounds an embedding's scale to the weights' type, as it was in training."""
        return torch.tensor(scale, device="cpu").to(self.dtype).item()

    def unquantized(self) -> "Precision":
        return self._replace(quantization=None)

    def in_float32(self) -> "Precision":
        return Precision(torch.float32)

    def for_vocabulary(self) -> "Precision":
        """Returns the precision of the embedding and output layer, which rounding harms most."""
        return self.with_fine_inputs()._replace(quantization="int8" if self.quantization else None)

    def for_gates(self) -> "Precision":
        """Returns the precision of a matrix that holds an MLP's gate and up projections."""
        return self.with_fine_inputs() if self.has_outliers else self

    def with_fine_inputs(self) -> "Precision":
        return self._replace(allows_bytes=False)

    def cache_dtype(self, backend: Backend) -> torch.dtype:
        if self.float32_cache:
            return torch.float32
        return backend.half_cache_dtype(self.dtype)

    def latent_dtype(self) -> torch.dtype:
        """Returns the type of cached latents. They are normalised, so float16 has the range."""
        return torch.float32 if self.float32_cache else torch.float16

    def _with_inputs(self, matrix: BlockWeight, dtype: torch.dtype) -> BlockWeight:
        """Sets what a quantised matrix is multiplied by."""
        format = matrix.format
        if not self.allows_bytes:
            format = format._replace(byte_inputs=False)
        return dataclasses.replace(matrix, format=format, dtype=dtype)

    def _dtype_for(self, stored: torch.dtype) -> torch.dtype:
        return stored if self.as_stored else self.dtype
