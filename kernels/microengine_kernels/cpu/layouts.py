"""Weights, caches and batches in the forms that the C++ kernels read."""

from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from ..formats import Weight, split_scales
from ..interface import Batch
from .native import CpuKernels, NativeObject, address
from .pages import Arena


class PackedMatrix(NamedTuple):
    """Holds a weight matrix in the layout of csrc/matrix.h, and keeps its memory alive."""

    layout: NativeObject  # the C++ `Matrix`, which points into `memory` and `scales`
    memory: Tensor
    bias: Tensor | None  # in the layout's column order
    scales: Tensor | None  # likewise; only where the kernels multiply in integers


class PagedCache(NamedTuple):
    """Holds one layer's keys and values in the layout of csrc/kv_cache.h."""

    layout: NativeObject  # the C++ `KVCache`, which points into `memory`
    memory: Tensor
    kv_width: int  # of one token's keys, over all heads


def pack_matrix(
    kernels: CpuKernels,
    arena: Arena,
    weights: Sequence[Weight],
    bias: Tensor | None,
    *,
    gated: bool,
) -> PackedMatrix:
    """Joins `[channels, inputs]` tensors into one packed matrix, in memory from `arena`."""
    inputs = weights[0].shape[1]
    if any(weight.shape[1] != inputs for weight in weights):
        raise ValueError("the parts of a matrix must have the same number of inputs")

    parts, channel_scales = split_scales(weights)
    channels = sum(len(part) for part in parts)
    dtype = parts[0].dtype
    layout = kernels.module.Matrix(
        dtype=kernels.dtypes[dtype],
        outputs=channels // 2 if gated else channels,
        inputs=inputs,
        gated=gated,
    )
    num_columns = layout.num_panels() * kernels.module.PANEL

    scales = None
    if channel_scales is not None:
        scales = _by_column(channel_scales, layout, num_columns)
    elif layout.integer_sums():
        scales = torch.zeros(num_columns, dtype=torch.float32)  # `fill` works them out

    memory = arena.take(layout.bytes())
    layout.place(data=memory.data_ptr(), scales=address(scales, torch.float32))
    first_channel = 0
    for part in parts:
        layout.fill(first_channel=first_channel, rows=address(part, dtype), count=len(part))
        first_channel += len(part)

    if bias is not None:
        bias = _by_column(bias, layout, num_columns)
    return PackedMatrix(layout=layout, memory=memory, bias=bias, scales=scales)


def _by_column(values: Tensor, layout: NativeObject, num_columns: int) -> Tensor:
    """Moves a value for each channel to the column that stores the channel, padding with zeros."""
    ordered = torch.zeros(num_columns, dtype=torch.float32)
    if layout.gated:
        columns = [layout.column(channel) for channel in range(2 * layout.outputs)]
        ordered[columns] = values.float()
    else:
        ordered[: layout.outputs] = values.float()
    return ordered


def padded_width(module: ModuleType, width: int) -> int:
    """Returns the room that a row of `width` outputs needs, since ops store whole vectors."""
    padding: int = -width % module.ROW_PADDING
    return width + padding


def native_step(module: ModuleType, batch: Batch) -> NativeObject:
    """Returns the `Step` of csrc/op.h for a batch. It is valid while the batch's tensors live."""
    attention = batch.attention
    num_seqs, table_width = attention.block_tables.shape
    return module.Step(
        num_tokens=batch.token_ids.numel(),
        token_ids=address(batch.token_ids, torch.int32),
        positions=address(batch.positions, torch.int32),
        slot_mapping=address(attention.slot_mapping, torch.int32),
        num_outputs=batch.output_rows.numel(),
        output_rows=address(batch.output_rows, torch.int32),
        num_seqs=num_seqs,
        query_start_loc=address(attention.query_start_loc, torch.int32),
        table_width=table_width,
        block_tables=address(attention.block_tables, torch.int32),
        num_media=batch.media_rows.numel(),
        media_rows=address(batch.media_rows, torch.int32),
        media=address(batch.media, torch.float32),
    )
