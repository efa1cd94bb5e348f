"""Matrices as row-major tensors, which is how the references and the Triton kernels keep them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..formats import Weight, split_scales


class DenseMatrix(NamedTuple):
    """A linear layer's weights as one row-major tensor, in their own type or as int8.

    In a stack of matrices, each tensor has one more dimension at its front.
    """

    stored: Tensor  # [channels, inputs]
    scales: Tensor | None  # [channels], if `stored` is int8
    dtype: torch.dtype  # the type that products are computed in
    bias: Tensor | None
    gated: bool

    @classmethod
    def of(
        cls, weights: Sequence[Weight], bias: Tensor | None, gated: bool, device: torch.device
    ) -> "DenseMatrix":
        parts, scales = split_scales(weights)
        if scales is not None:
            scales = scales.to(device)
        if bias is not None:
            bias = bias.float().to(device)
        return cls(torch.cat(parts).to(device), scales, weights[0].dtype, bias, gated)

    @classmethod
    def stack(cls, matrices: Sequence["DenseMatrix"]) -> "DenseMatrix":
        return matrices[0]._replace(
            stored=torch.stack([matrix.stored for matrix in matrices]),
            scales=_stack_if_given([matrix.scales for matrix in matrices]),
            bias=_stack_if_given([matrix.bias for matrix in matrices]),
        )

    @property
    def weight(self) -> Tensor:
        """The weights in `dtype`."""
        if self.scales is None:
            return self.stored
        return (self.stored * self.scales[..., None]).to(self.dtype)

    def select(self, indices: Tensor) -> "DenseMatrix":
        """Returns a copy of some of a stack's matrices, or of some of one matrix's channels."""
        chosen = self._replace(stored=self.stored[indices])
        if self.scales is not None:
            chosen = chosen._replace(scales=self.scales[indices])
        if self.bias is not None:
            chosen = chosen._replace(bias=self.bias[indices])
        return chosen

    def multiply(self, x: Tensor) -> Tensor:
        """Returns `x @ weight.T + bias`. For a stack, `x` is `[matrices, rows, inputs]`."""
        products = x.to(self.dtype) @ self.weight.mT
        if self.bias is None:
            return products
        return products + self.bias[..., None, :]


def _stack_if_given(tensors: list[Tensor | None]) -> Tensor | None:
    given = [tensor for tensor in tensors if tensor is not None]
    return torch.stack(given) if given else None
