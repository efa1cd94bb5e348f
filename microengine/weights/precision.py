"""Settles the number formats of a model's weights and of its KV cache."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from microengine_kernels import Backend
from microengine_kernels.formats import Int8Weight, Weight

from ..config import EngineConfig


class Precision(NamedTuple):
    """The `dtype` and `quantization` options, as they apply to one checkpoint."""

    dtype: torch.dtype  # of dense matrices
    quantization: Literal["int8"] | None = None
    float32_cache: bool = False

    @classmethod
    def of(cls, config: EngineConfig, stored_dtype: torch.dtype) -> "Precision":
        dtype = stored_dtype if config.dtype == "auto" else getattr(torch, config.dtype)
        return cls(dtype, config.quantization, float32_cache=config.dtype == "float32")

    def convert(self, matrix: Tensor) -> Weight:
        """Returns a stored matrix in the format that the engine will keep it in."""
        matrix = matrix.to(self.dtype).contiguous()
        if self.quantization == "int8":
            return Int8Weight.quantize(matrix)
        return matrix

    def unquantized(self) -> "Precision":
        return self._replace(quantization=None)

    def cache_dtype(self, backend: Backend) -> torch.dtype:
        if self.float32_cache:
            return torch.float32
        return backend.half_cache_dtype(self.dtype)

    def latent_dtype(self) -> torch.dtype:
        """Returns the type of cached latents. They are normalised, so float16 has the range."""
        return torch.float32 if self.float32_cache else torch.float16
