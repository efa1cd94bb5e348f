"""Overwrites some channels of a packed matrix. Its memory stays where recordings expect it."""

from typing import NamedTuple

import torch
from torch import Tensor

from .blocks import BlockWeight
from .cpu.backend import CpuBackend
from .cpu.layouts import PackedMatrix, as_entries, fill
from .formats import Weight, split_scales
from .interface import Backend, Matrix, Stack
from .reference.matrices import RowMatrix


class Target(NamedTuple):
    """A matrix whose parts are all of one format, or one matrix of a stack."""

    backend: Backend
    packed: Matrix | Stack
    place_in_stack: int | None = None


def refill(target: Target, first_channel: int, weight: Weight) -> None:
    """Writes `weight`, which is in the matrix's own format, as the channels from this one on."""
    matrix = _matrix(target)
    channels = torch.arange(first_channel, first_channel + weight.shape[0])
    if isinstance(matrix, PackedMatrix):
        _refill_packed(target, matrix, channels, weight)
        return

    (new,) = RowMatrix.parts_of([weight], None, False, target.backend.device)
    rows = _rows(target, matrix, channels)
    for old, values in zip(tensors_in(matrix._replace(bias=None)), tensors_in(new), strict=True):
        old[rows] = values


def refill_bias(target: Target, channels: Tensor, values: Tensor) -> None:
    matrix = _matrix(target)
    if isinstance(matrix, PackedMatrix):
        bias = matrix.by_column[-1]
        places = _columns(target, matrix, channels)
    else:
        bias = matrix.bias
        places = _rows(target, matrix, channels)
    assert bias is not None
    bias[places] = values.to(bias.device, bias.dtype)


def tensors_in(packed: object) -> list[Tensor]:
    """Returns the tensors that hold a matrix, a stack or a cache."""
    if isinstance(packed, Tensor):
        return [packed]
    if isinstance(packed, tuple | list):
        return [tensor for part in packed for tensor in tensors_in(part)]
    return []


def bulk_of(packed: Matrix | Stack) -> list[Tensor]:
    """Returns the tensors that hold the weights themselves, without their scales and biases."""
    parts = [packed] if isinstance(packed, RowMatrix) else packed
    return [part.stored if isinstance(part, RowMatrix) else part.memory for part in parts]


def _matrix(target: Target) -> PackedMatrix | RowMatrix:
    packed = target.packed
    place = target.place_in_stack or 0
    if isinstance(packed, RowMatrix):
        return packed.map(lambda tensor: tensor[place])
    matrix: PackedMatrix | RowMatrix = packed[place]
    return matrix


def _rows(target: Target, matrix: RowMatrix, channels: Tensor) -> Tensor:
    """Returns the rows that store these channels. Gates and ups come in turn."""
    if matrix.gated:
        half = len(matrix.stored) // 2
        channels = channels % half * 2 + channels // half
    return channels.to(target.backend.device)


def _columns(target: Target, matrix: PackedMatrix, channels: Tensor) -> Tensor:
    """Returns the columns that store these channels, as `Matrix::column` does in C++."""
    if not matrix.layout.gated:
        return channels
    assert isinstance(target.backend, CpuBackend)
    lanes = target.backend.panel // 2
    num_outputs: int = matrix.layout.outputs
    outputs = channels % num_outputs
    return outputs + (outputs // lanes + channels // num_outputs) * lanes


def _refill_packed(target: Target, matrix: PackedMatrix, channels: Tensor, weight: Weight) -> None:
    assert isinstance(target.backend, CpuBackend)
    columns = _columns(target, matrix, channels)
    *of_blocks, channel_scales, _ = matrix.by_column
    if isinstance(weight, BlockWeight):
        values = weight.codes
        scales: Tensor | None = weight.scales.row_scales
        for by_panel, new in zip(of_blocks[1:], weight.scales[1:], strict=True):
            if by_panel is not None and new is not None:
                panel = by_panel.shape[-1]
                entries = as_entries(new.cpu(), weight.format, matrix.layout.depth())
                by_panel[columns // panel, :, columns % panel] = entries
    else:
        (values,), scales = split_scales([weight])

    if scales is not None and channel_scales is not None:
        channel_scales[columns] = scales.cpu()
    fill(target.backend.kernels, matrix.layout, int(channels[0]), values)
