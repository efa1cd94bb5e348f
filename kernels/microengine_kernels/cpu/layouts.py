"""Weights, caches, settings and batches in the forms that the C++ kernels read."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..bit_fields import PackedCodes
from ..blocks import GROUP_MULTIPLE, BlockFormat, BlockScales, BlockWeight, Codes
from ..formats import Weight, split_scales
from ..interface import Batch, Pages, pages_of
from ..settings import Convolution, DeltaNet, HeadNorms, Indexer, Norm, Routing, Scoring
from .native import CpuKernels, NativeObject, address
from .pages import Arena

_CACHE_LINE = 64  # bytes


class PackedMatrix(NamedTuple):
    """Holds a weight matrix in the layout of csrc/matrix.h, and keeps its memory alive."""

    layout: NativeObject  # the C++ `Matrix`, which points into the tensors below
    memory: Tensor
    by_column: list[Tensor | None]  # the bias and any scales, in the layout's column order


# A matrix whose parts differ in format has several, whose outputs lie side by side.
PackedParts = list[PackedMatrix]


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
    """Joins `[channels, inputs]` weights of one kind into a matrix, in memory from `arena`."""
    inputs = weights[0].shape[1]
    if any(weight.shape[1] != inputs for weight in weights):
        raise ValueError("the parts of a matrix must have the same number of inputs")

    blocks = [weight for weight in weights if isinstance(weight, BlockWeight)]
    parts: Sequence[Tensor | PackedCodes]
    if blocks:
        parts = [weight.stored for weight in blocks]
        block_scales = BlockScales.join([weight.scales for weight in blocks], torch.cat)
        channel_scales: Tensor | None = block_scales.row_scales
    else:
        parts, channel_scales = split_scales(weights)

    channels = sum(part.shape[0] for part in parts)
    dtype = parts[0].dtype if isinstance(parts[0], Tensor) else torch.uint8
    layout = kernels.module.Matrix(
        dtype=kernels.dtypes[dtype],
        outputs=channels // 2 if gated else channels,
        inputs=inputs,
        gated=gated,
    )
    columns = Columns(kernels.module.PANEL, layout)
    by_column: list[Tensor | None] = []
    if blocks:
        by_column += _set_blocks(kernels, arena, layout, columns, blocks[0], block_scales)

    scales = None
    if channel_scales is not None:
        scales = columns.arrange(channel_scales)
    elif layout.integer_sums():
        scales = torch.zeros(columns.count, dtype=torch.float32)  # `fill` works them out
    if bias is not None:
        bias = columns.arrange(bias.float())

    memory = arena.take(layout.bytes())
    layout.place(data=memory.data_ptr(), scales=floats(scales), bias=floats(bias))
    first_channel = 0
    for part in parts:
        fill(kernels, layout, first_channel, part)
        first_channel += part.shape[0]
    return PackedMatrix(layout, memory, by_column=[*by_column, scales, bias])


def fill(
    kernels: CpuKernels, layout: NativeObject, first_channel: int, part: Tensor | PackedCodes
) -> None:
    """Writes some of a matrix's channels, on all the kernels' threads."""
    rows = (part if isinstance(part, Tensor) else part.blocks).cpu().contiguous()
    packing = kernels.module.Packing()
    if isinstance(part, PackedCodes):
        packing = kernels.module.Packing(
            part.block_weights, rows.shape[2], part.planes, part.flipped
        )
    layout.fill(kernels.pool, first_channel, address(rows, rows.dtype), len(rows), packing)


class Columns:
    """Says which column of a packed matrix stores each channel."""

    def __init__(self, panel: int, layout: NativeObject) -> None:
        self.panel = panel
        self.count: int = layout.num_panels() * panel
        self._of_channels: slice | Tensor = slice(layout.outputs)
        if layout.gated:  # each panel has half a panel of gate channels, and then their ups
            outputs = torch.arange(layout.outputs)
            gates = outputs + outputs // (panel // 2) * (panel // 2)
            self._of_channels = torch.cat([gates, gates + panel // 2])

    def arrange(self, values: Tensor) -> Tensor:
        """Moves each channel's values to its column, padding with zeros."""
        ordered = values.new_zeros(self.count, *values.shape[1:])
        ordered[self._of_channels] = values
        return ordered


def _set_blocks(
    kernels: CpuKernels,
    arena: Arena,
    layout: NativeObject,
    columns: Columns,
    like: BlockWeight,
    scales: BlockScales,
) -> BlockScales:
    """Gives a matrix its format and its scales, and returns the tensors that hold those."""

    def by_panel(values: Tensor) -> Tensor:
        if values.dim() == 1:
            return values
        entries = as_entries(values, like.format, layout.depth())
        shape = (layout.num_panels(), entries.shape[1], columns.panel)
        size = math.prod(shape) * entries.element_size()
        packed = arena.take(size + -size % _CACHE_LINE)[:size].view(entries.dtype).view(shape)
        return packed.copy_(columns.arrange(entries).unflatten(0, (-1, columns.panel)).mT)

    packed = scales.map(by_panel)
    dtype = packed.block_scales.dtype
    offset = -min(
        like.format.values, default=-like.format.offset
    )  # the kernels' codes are unsigned
    layout.set_blocks(
        bits=like.format.codes.bits,
        is_e4m3=like.format.codes is Codes.E4M3,
        table=[value + offset for value in like.format.values],
        offset=offset,
        group=min(like.format.group, GROUP_MULTIPLE),
        block=like.format.block,
        byte_inputs=like.format.byte_inputs,
        scale_dtype=kernels.dtypes[dtype],
        group_scales=address(packed.group_scales, torch.int16),
        group_mins=address(packed.group_mins, torch.int16),
        block_scales=address(packed.block_scales, dtype),
        block_mins=address(packed.block_mins, dtype),
    )
    return packed


def as_entries(values: Tensor, format: BlockFormat, depth: int) -> Tensor:
    """Returns rows of scales as the kernels count them: by block, or as int16 by pair of groups."""
    if values.dtype != torch.int8:
        return functional.pad(values, (0, math.ceil(depth / format.block) - values.shape[1]))
    group = min(format.group, GROUP_MULTIPLE)
    values = values[..., None].expand(-1, -1, format.group // group).flatten(1)
    padding = 2 * math.ceil(depth / (2 * group)) - values.shape[1]
    return functional.pad(values, (0, padding)).contiguous().view(torch.int16)


def padded_width(module: ModuleType, width: int) -> int:
    """Returns the room that a row of `width` outputs needs, since ops store whole vectors."""
    padding: int = -width % module.ROW_PADDING
    return width + padding


def floats(tensor: Tensor | None) -> int:
    return address(tensor, torch.float32)


def ints(tensor: Tensor | None) -> int:
    return address(tensor, torch.int32)


# Each of the objects below is valid while the tensors that it was made from live.


def native_norm(module: ModuleType, norm: Norm | None) -> NativeObject:
    if norm is None:
        return module.Norm()
    return module.Norm(weight=floats(norm.weight), eps=norm.eps)


def native_head_norms(module: ModuleType, norms: HeadNorms | None) -> NativeObject:
    if norms is None:
        return module.HeadNorms()
    return module.HeadNorms(
        query=floats(norms.query.weight),
        key=floats(norms.key.weight),
        values=norms.values,
        eps=norms.query.eps,
        across_heads=norms.across_heads,
    )


def native_scoring(module: ModuleType, scoring: Scoring) -> NativeObject:
    return module.Scoring(
        window=scoring.window or 0,
        scale=scoring.scale or 0,
        softcap=scoring.softcap or 0,
        sinks=floats(scoring.sinks),
        beta=scoring.query_scaling.beta,
        period=scoring.query_scaling.period,
    )


def native_routing(module: ModuleType, routing: Routing) -> NativeObject:
    addresses = {"scales": floats(routing.scales), "choice_bias": floats(routing.choice_bias)}
    return module.Routing(**routing._asdict() | addresses)


def native_indexer(module: ModuleType, indexer: Indexer) -> NativeObject:
    return module.Indexer(
        group_size=indexer.group_size,
        top_groups=indexer.top_groups,
        query_norm=native_norm(module, indexer.query_norm),
        key_norm=native_norm(module, indexer.key_norm),
        frequencies=floats(indexer.frequencies),
        scale=indexer.scale,
    )


def native_convolution(
    module: ModuleType, layer: Convolution, states: Tensor, first: int = 0
) -> NativeObject:
    """A sequence's history starts at index `first` of its state."""
    return module.Convolution(
        width=layer.weights.shape[1],
        num_taps=len(layer.weights),
        dilation=layer.dilation,
        silu=layer.silu,
        weights=floats(layer.weights),
        bias=floats(layer.bias),
        histories=floats(states) + first * states.itemsize,
        num_slots=len(states),
        slot_stride=states.stride(0),
    )


def native_delta_net(module: ModuleType, layer: DeltaNet, states: Tensor) -> NativeObject:
    convolution = Convolution(layer.convolution, layer.convolution_bias, silu=True)
    return module.DeltaNet(
        key_heads=layer.key_heads,
        value_heads=layer.value_heads,
        key_dim=layer.key_dim,
        value_dim=layer.value_dim,
        convolution=native_convolution(module, convolution, states, layer.history_start),
        decay_rates=floats(layer.decay_rates),
        decay_biases=floats(layer.decay_biases),
        norm=native_norm(module, layer.norm),
        sigmoid_gates=layer.sigmoid_gates,
        skips=floats(layer.skips),
        states=floats(states),
        state_size=layer.state_size,
        history_start=layer.history_start,
        drafts_start=layer.drafts_start,
        count_index=layer.count_index,
    )


def native_step(module: ModuleType, batch: Batch) -> NativeObject:
    attention = batch.attention
    return module.Step(
        num_tokens=batch.token_ids.numel(),
        token_ids=ints(batch.token_ids),
        positions=ints(batch.positions),
        seq_indices=ints(attention.seq_indices),
        rope_positions=floats(batch.rope_positions),
        num_outputs=batch.output_rows.numel(),
        output_rows=ints(batch.output_rows),
        next_slots=ints(batch.next_slots),
        num_seqs=attention.seq_lens.numel(),
        query_start_loc=ints(attention.query_start_loc),
        known_lens=ints(attention.known_lens),
        state_slots=ints(attention.state_slots),
        lora_slots=ints(attention.lora_slots),
        pages=_native_pages(module, pages_of(attention, window=None)),
        window_pages=_native_pages(module, pages_of(attention, window=1)),
        num_media=batch.media_rows.numel(),
        media_width=batch.media.shape[1],
        media_rows=ints(batch.media_rows),
        media=floats(batch.media),
    )


def _native_pages(module: ModuleType, pages: Pages) -> NativeObject:
    return module.Pages(
        slot_mapping=ints(pages.slot_mapping),
        table_width=pages.block_tables.shape[1],
        block_tables=ints(pages.block_tables),
    )
