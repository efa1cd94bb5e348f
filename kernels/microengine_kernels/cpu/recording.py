"""Records a model's ops once, as a C++ program over static buffers."""

from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from ..interface import AllReduce, Batch, Loras
from ..settings import (
    PLAIN_SCORING,
    SILU,
    Convolution,
    DeltaNet,
    Gate,
    HeadNorms,
    Indexer,
    Norm,
    Routing,
    Scoring,
)
from . import layouts
from .layouts import PackedMatrix, PackedParts, PagedCache, floats, ints, padded_width
from .native import CpuKernels, NativeObject
from .pages import reserve

_CACHE_LINE_FLOATS = 16


class Buffer:
    """Stands for an activation in a recording, with a row for each token or for each output.

    Once the model drops its last reference, the memory goes back to `free` for later ops to take.
    """

    def __init__(
        self, module: ModuleType, memory: Tensor, width: int, outputs_only: bool, free: list[Tensor]
    ) -> None:
        self.width = width
        self.outputs_only = outputs_only
        self.values = memory[:, :width]
        self._module = module
        self._memory = memory
        self._free = free
        self.rows = self.rows_from(0)

    def rows_from(self, column: int) -> NativeObject:
        """Returns the kernels' view of the rows, from one of their columns on."""
        return self._module.Rows(
            data=self._memory[:, column:].data_ptr(),
            width=self.width - column,
            stride=self._memory.stride(0),
            outputs_only=self.outputs_only,
        )

    def __del__(self) -> None:
        self._free.append(self._memory)


def rows_in_use(batch: Batch, outputs_only: bool) -> int:
    """Returns how many rows of a buffer a batch fills."""
    if outputs_only:
        return batch.output_rows.numel()
    return batch.token_ids.numel()


class HostWork(NamedTuple):
    """What torch does between two of the program's ops.

    It holds tensors and not buffers, so that their memory can still be reused.
    """

    ops_before: int
    run: Callable[[Batch], None]


class Recorder:
    """Implements `Ops` by appending each op to a C++ program, and computes nothing."""

    def __init__(
        self, kernels: CpuKernels, max_tokens: int, max_outputs: int, loras: Loras | None
    ) -> None:
        module = kernels.module
        self.max_tokens = max_tokens
        self.max_outputs = max_outputs
        self.program: NativeObject = module.Program(max_tokens=max_tokens, max_outputs=max_outputs)
        self.host_work: list[HostWork] = []
        self._module = module
        self._dtypes = kernels.dtypes
        self._loras = loras
        # The memory of dropped buffers, by their width and `outputs_only`.
        self._free: defaultdict[tuple[int, bool], list[Tensor]] = defaultdict(list)
        self._kept_alive: list[object] = []  # the program holds only their addresses

    def embed(self, table: PackedParts) -> Buffer:
        (whole,) = table
        out = self._new_buffer(whole.layout.inputs)
        self._kept_alive.append(table)
        self.program.embed(out=out.rows, table=whole.layout)
        for slot, own in self._loras.embeddings_of(table).items() if self._loras else ():
            self._kept_alive.append(own)
            self.program.embed(out.rows, own.rows[0].layout, ints(own.places), slot)
        return out

    def place_media(self, x: Buffer, part: int) -> Buffer:
        self.program.place_media(x=x.rows, part=part)
        return x

    def rotary(self, frequencies: Tensor, scale: float, axes: Tensor | None = None) -> Buffer:
        out = self._new_buffer(2 * len(frequencies))
        self._kept_alive += [frequencies, axes]
        self.program.rotary(
            out=out.rows, frequencies=floats(frequencies), axes=ints(axes), scale=scale
        )
        return out

    def linear(
        self,
        x: Buffer,
        matrix: PackedParts,
        *,
        norm: Norm | None = None,
        add_to: Buffer | None = None,
        gate: Gate = SILU,
    ) -> Buffer:
        if add_to and len(matrix) > 1:
            raise ValueError("a matrix that is added to a residual must have one format")
        outputs = sum(part.layout.outputs for part in matrix)
        out = self._output(x, add_to, matrix[0].layout.inputs, outputs)
        self._kept_alive += [matrix, norm]

        # A part may write past its last output, where the next one then writes over it.
        first_output = 0
        for part in matrix:
            self.program.linear(
                out=out.rows_from(first_output),
                x=x.rows,
                matrix=part.layout,
                norm=layouts.native_norm(self._module, norm),
                gate=self._module.Gate(**gate._asdict()),
                add_to_out=add_to is not None,
                loras=self._loras_of(part),
            )
            first_output += part.layout.outputs
        return out

    def norm(self, x: Buffer, norm: Norm, add_to: Buffer | None = None, groups: int = 1) -> Buffer:
        out = self._output(x, add_to, len(norm.weight), x.width)
        self._kept_alive.append(norm)
        self.program.norm(
            out=out.rows,
            x=x.rows,
            norm=layouts.native_norm(self._module, norm),
            add_to_out=add_to is not None,
            groups=groups,
        )
        return out

    def scale(self, x: Buffer, factor: float) -> Buffer:
        self.program.scale(x=x.rows, factor=factor)
        return x

    def soft_cap(self, x: Buffer, cap: float) -> Buffer:
        self.program.soft_cap(x=x.rows, cap=cap)
        return x

    def sigmoid_gate(self, x: Buffer, gates: Buffer) -> Buffer:
        self.program.sigmoid_gate(x=x.rows, gates=gates.rows)
        return x

    def gated(self, gates: Buffer, ups: Buffer, gate: Gate) -> Buffer:
        self.program.gated(gates=gates.rows, ups=ups.rows, gate=self._module.Gate(**gate._asdict()))
        return ups

    def columns(self, x: Buffer, first: int, width: int) -> Buffer:
        out = self._new_buffer(width, outputs_only=x.outputs_only)
        self.program.columns(out=out.rows, x=x.rows, first=first)
        return out

    def to_streams(
        self, x: Buffer, count: int, gates: Buffer | None = None, add_to: Buffer | None = None
    ) -> Buffer:
        out = self._output(x, add_to, x.width, count * x.width)
        self.program.to_streams(
            out=out.rows, x=x.rows, gates=gates and gates.rows, add_to_out=add_to is not None
        )
        return out

    def mix_streams(self, x: Buffer, gates: Buffer, count: int) -> Buffer:
        out = self._output(x, None, gates.width, x.width // count)
        self.program.mix_streams(out=out.rows, x=x.rows, gates=gates.rows)
        return out

    def stream_scores(self, keys: Buffer, queries: Buffer, count: int) -> Buffer:
        out = self._output(keys, None, queries.width, count)
        self.program.stream_scores(out=out.rows, keys=keys.rows, queries=queries.rows)
        return out

    def attention(
        self,
        qkv: Buffer,
        rotary: Buffer,
        cache: PagedCache,
        *,
        norms: HeadNorms | None = None,
        scoring: Scoring = PLAIN_SCORING,
    ) -> Buffer:
        width = qkv.width if qkv.outputs_only else qkv.width - 2 * cache.kv_width
        out = self._new_buffer(width, outputs_only=qkv.outputs_only)
        self._kept_alive += [cache, norms, scoring]
        self.program.attention(
            out=out.rows,
            qkv=qkv.rows,
            rotary=rotary.rows,
            cache=cache.layout,
            norms=layouts.native_head_norms(self._module, norms),
            scoring=layouts.native_scoring(self._module, scoring),
        )
        return out

    def shared_attention(
        self, queries: Buffer, rotary: Buffer, cache: PagedCache, norm: Norm, scoring: Scoring
    ) -> Buffer:
        if not (queries.outputs_only and rotary.outputs_only):
            raise ValueError("only the outputs attend to a shared cache")
        return self.attention(queries, rotary, cache, norms=HeadNorms(norm, norm), scoring=scoring)

    def indexed_attention(
        self,
        qkv: Buffer,
        index: Buffer,
        rotary: Buffer,
        cache: Tensor,
        index_cache: Tensor,
        norms: HeadNorms,
        indexer: Indexer,
    ) -> Buffer:
        out = self._new_buffer(qkv.width - cache.shape[-1])
        self._kept_alive += [norms, indexer]
        self.program.indexed_attention(
            out=out.rows,
            qkv=qkv.rows,
            index=index.rows,
            rotary=rotary.rows,
            cache=self._rows_cache(cache, value_dim=len(norms.query.weight)),
            index_cache=self._rows_cache(index_cache, value_dim=0),
            norms=layouts.native_head_norms(self._module, norms),
            indexer=layouts.native_indexer(self._module, indexer),
        )
        return out

    def latent_attention(
        self,
        queries: Buffer,
        latents: Buffer,
        rotary: Buffer,
        cache: Tensor,
        norm: Norm,
        scale: float,
    ) -> Buffer:
        value_dim = len(norm.weight)
        out = self._new_buffer(queries.width // cache.shape[-1] * value_dim)
        self._kept_alive.append(norm)
        self.program.latent_attention(
            out=out.rows,
            queries=queries.rows,
            latents=latents.rows,
            rotary=rotary.rows,
            cache=self._rows_cache(cache, value_dim),
            norm=layouts.native_norm(self._module, norm),
            scale=scale,
        )
        return out

    def linear_by_head(self, x: Buffer, matrices: list[PackedMatrix]) -> Buffer:
        layout = matrices[0].layout
        out = self._output(x, None, len(matrices) * layout.inputs, len(matrices) * layout.outputs)
        self._kept_alive.append(matrices)
        self.program.linear_by_head(
            out=out.rows, x=x.rows, matrices=[matrix.layout for matrix in matrices]
        )
        return out

    def experts(
        self,
        x: Buffer,
        logits: Buffer,
        routing: Routing,
        gate_up: list[PackedMatrix],
        down: list[PackedMatrix],
        *,
        norm: Norm | None,
        add_to: Buffer | None = None,
        gate: Gate = SILU,
    ) -> Buffer:
        out = self._output(x, add_to, gate_up[0].layout.inputs, down[0].layout.outputs)
        self._kept_alive += [routing, gate_up, down, norm]
        self.program.experts(
            out=out.rows,
            x=x.rows,
            logits=logits.rows,
            routing=layouts.native_routing(self._module, routing),
            gate_up=[matrix.layout for matrix in gate_up],
            down=[matrix.layout for matrix in down],
            norm=layouts.native_norm(self._module, norm),
            gate=self._module.Gate(**gate._asdict()),
            add_to_out=add_to is not None,
            first_loras=self._loras_of(gate_up),
            second_loras=self._loras_of(down),
        )
        return out

    def delta_net(self, x: Buffer, layer: DeltaNet, states: Tensor) -> Buffer:
        out = self._output(x, None, layer.prepared_width + layer.value_width, layer.value_width)
        prepared = self._new_buffer(layer.prepared_width)
        self._kept_alive += [layer, states]
        self.program.delta_net(
            out=out.rows,
            x=x.rows,
            prepared=prepared.rows,
            layer=layouts.native_delta_net(self._module, layer, states),
        )
        return out

    def convolve(
        self, x: Buffer, layer: Convolution, states: Tensor, add_to: Buffer | None = None
    ) -> Buffer:
        out = self._output(x, None, layer.weights.shape[1], x.width)
        self._kept_alive += [layer, states]
        native = layouts.native_convolution(self._module, layer, states)
        self.program.convolve(out=out.rows, x=x.rows, layer=native, add_to=add_to and add_to.rows)
        return add_to or out

    def host_rows(self, width: int, look_up: Callable[[Batch], Tensor]) -> Buffer:
        out = self._new_buffer(width)
        values = out.values

        def run(batch: Batch) -> None:
            values[: rows_in_use(batch, outputs_only=False)] = look_up(batch)

        self.host_work.append(HostWork(self.program.num_ops(), run))
        return out

    def load_rows(self, cache: Tensor) -> Buffer:
        out = self._new_buffer(cache.shape[-1])
        self._copy_rows(out, cache, to_cache=False)
        return out

    def store_rows(self, x: Buffer, cache: Tensor, *, in_next_slots: bool = False) -> None:
        if in_next_slots != x.outputs_only:
            raise ValueError("the outputs, and only they, go to their next slots")
        self._copy_rows(x, cache, to_cache=True)

    def select_outputs(self, x: Buffer) -> Buffer:
        out = self._new_buffer(x.width, outputs_only=True)
        self.program.select_outputs(out=out.rows, x=x.rows)
        return out

    def reduce(self, x: Buffer, all_reduce: AllReduce, add_to: Buffer | None = None) -> Buffer:
        terms, outputs_only = x.values, x.outputs_only
        residual = add_to.values if add_to else None

        def run(batch: Batch) -> None:
            num_rows = rows_in_use(batch, outputs_only)
            total = all_reduce(terms[:num_rows])
            if residual is None:
                terms[:num_rows] = total
            else:
                residual[:num_rows] += total

        self.host_work.append(HostWork(self.program.num_ops(), run))
        return add_to or x

    def _rows_cache(self, cache: Tensor, value_dim: int) -> NativeObject:
        num_blocks, block_size, width = cache.shape
        self._kept_alive.append(cache)
        return self._module.LatentCache(
            data=cache.data_ptr(),
            dtype=self._dtypes[cache.dtype],
            num_blocks=num_blocks,
            block_size=block_size,
            width=width,
            value_dim=value_dim,
        )

    def _loras_of(self, part: object) -> NativeObject:
        loras = self._loras.of(part) if self._loras else None
        return loras.layout if loras else None

    def _copy_rows(self, x: Buffer, cache: Tensor, to_cache: bool) -> None:
        num_slots, width = cache.flatten(0, 1).shape
        self._kept_alive.append(cache)
        self.program.copy_rows(
            rows=x.rows,
            cache=self._module.Rows(data=floats(cache), width=width, stride=width),
            num_slots=num_slots,
            to_cache=to_cache,
        )

    def _output(self, x: Buffer, add_to: Buffer | None, inputs: int, outputs: int) -> Buffer:
        """Returns the buffer for an op that maps one width to another, if the widths fit."""
        out = add_to or self._new_buffer(outputs, outputs_only=x.outputs_only)
        if (x.width, out.width, x.outputs_only) != (inputs, outputs, out.outputs_only):
            raise ValueError(
                f"a {outputs}x{inputs} matrix cannot map width {x.width} to {out.width}"
            )
        return out

    def _new_buffer(self, width: int, *, outputs_only: bool = False) -> Buffer:
        """Returns a buffer, on the memory of a dropped one of the same shape if there is one."""
        free = self._free[width, outputs_only]
        if not free:
            free.append(self._allocate(width, outputs_only))
        return Buffer(self._module, free.pop(), width, outputs_only, free)

    def _allocate(self, width: int, outputs_only: bool) -> Tensor:
        """Returns new memory for a buffer, which lives as long as the recording."""
        num_rows = self.max_outputs if outputs_only else self.max_tokens
        # A matrix's last part may start anywhere, and write a whole panel from there. The extra
        # line keeps the rows of a power-of-two width out of each other's cache sets.
        stride = padded_width(self._module, width) + self._module.PANEL + _CACHE_LINE_FLOATS
        memory = reserve(num_rows * stride * torch.float32.itemsize)
        self._kept_alive.append(memory)
        return memory.view(torch.float32).view(num_rows, stride)
