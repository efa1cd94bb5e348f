"""Gated DeltaNet layers (Qwen3-Next, Qwen3.5) on packed batches, with a seat of state for each running sequence.

A state never takes in a draft. Drafts' inputs are set aside, and the next step folds in those that were accepted.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from microengine_kernels import CpuKernels
from microengine_kernels.delta_rule import delta_rule

from ..model import MAX_STATE_DRAFTS

SUPPORTED = ("Qwen3NextGatedDeltaNet", "Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")


class _State(NamedTuple):
    matrices: Tensor  # [seats, value_heads, key_dim, value_dim]
    history: Tensor  # [seats * ring + 1, channels], the convolution's inputs by position; the last row is a dump
    drafts: Tensor  # [seats * MAX_STATE_DRAFTS + 1, width]


class RecurrentStep(NamedTuple):
    """Where a batch reads and writes, for every layer alike. All of it is derived on the device."""

    taps: Tensor  # [kernel, tokens], into the tokens followed by each sequence's history and a row of zeros
    history_read: Tensor
    history_write: Tensor
    drafts_write: Tensor
    fresh: Tensor  # [seqs], true where a sequence starts
    accepted_runs: Tensor
    runs: Tensor
    most_rows: int
    any_fresh: bool


class DeltaNets:
    def __init__(self, modules: list[Any], kernels: CpuKernels | None) -> None:
        self._modules, self._kernels, first = modules, kernels, modules[0]
        self._kernel_size, self._ring = (
            first.conv_kernel_size,
            first.conv_kernel_size - 1 + MAX_STATE_DRAFTS,
        )
        self._matrix = first.num_v_heads, first.head_k_dim, first.head_v_dim
        self._channels, self._width = first.conv_dim, first.conv_dim + 2 * first.num_v_heads
        floats = (
            math.prod(self._matrix) + self._ring * self._channels + MAX_STATE_DRAFTS * self._width
        )
        self.seat_bytes = 4 * floats * len(modules)
        self._states: dict[nn.Module, _State] = {}
        self._folded = torch.empty(0)  # positions in each seat's matrices
        self._most_drafts = 0  # bounds how many can have been accepted
        for module in modules:  # on the instance, since the class may serve others
            module.forward = functools.partial(self._forward, module)

    def allocate(self, seats: int, device: torch.device) -> None:
        if seats == len(self._folded):
            return
        empty = functools.partial(torch.empty, dtype=torch.float32, device=device)
        self._folded = torch.zeros(seats, dtype=torch.int64, device=device)
        for module in self._modules:
            rings = (
                empty(seats * self._ring + 1, self._channels),
                empty(seats * MAX_STATE_DRAFTS + 1, self._width),
            )
            self._states[module] = _State(empty(seats, *self._matrix), *rings)

    def begin(self, batch: Any) -> RecurrentStep:
        paging, device, taps = batch.attention, batch.positions.device, self._kernel_size - 1
        bounds, ends, known = (
            paging.query_start_loc.long(),
            paging.seq_lens.long(),
            paging.known_lens.long(),
        )
        seats, positions, starts = (
            paging.seats.long(),
            batch.positions.long(),
            paging.num_computed_tokens.long(),
        )
        tokens, seqs, num_seats = positions.shape[0], ends.shape[0], len(self._folded)
        rows, back = (
            torch.arange(tokens, device=device),
            torch.arange(taps, -1, -1, device=device)[:, None],
        )
        seq = torch.searchsorted(bounds, rows, right=True) - 1

        wanted = positions - back
        earlier = tokens + seq * taps + wanted - starts[seq] + taps
        sources = torch.where(
            wanted < 0,
            tokens + seqs * taps,
            torch.where(wanted >= starts[seq], rows - back, earlier),
        )
        history_read = seats[:, None] * self._ring + (starts[:, None] - back[:-1, 0]) % self._ring
        in_ring = seats[seq] * self._ring + positions % self._ring
        history_write = torch.where(
            positions >= ends[seq] - self._ring, in_ring, num_seats * self._ring
        )
        depth = positions - known[seq]
        drafts_write = torch.where(
            depth >= 0, seats[seq] * MAX_STATE_DRAFTS + depth, num_seats * MAX_STATE_DRAFTS
        )

        accepted = torch.where(starts > 0, starts - self._folded[seats], 0).clamp(
            0, self._most_drafts
        )
        self._folded[seats] = known
        lengths = paging.query_start_loc_cpu.diff()
        self._most_drafts = max(
            self._most_drafts, int((paging.seq_lens_cpu - paging.known_lens_cpu).max())
        )
        return RecurrentStep(
            sources,
            history_read.flatten(),
            history_write,
            drafts_write,
            starts == 0,
            torch.stack([seats * MAX_STATE_DRAFTS, accepted, accepted, seats], dim=1).int(),
            torch.stack([bounds[:-1], ends - starts, known - starts, seats], dim=1).int(),
            int(lengths.max()),
            bool((lengths == paging.seq_lens_cpu).any()),
        )

    def _forward(
        self, module: Any, hidden_states: Tensor, recurrent: RecurrentStep | None = None, **_: Any
    ) -> Tensor:
        if recurrent is None:  # the probe
            return hidden_states
        state, step, tokens = self._states[module], recurrent, hidden_states.shape[1]
        mixed, gate, rate, decay = _project(module, hidden_states)
        pool = torch.cat(
            [mixed, state.history[step.history_read], mixed.new_zeros(1, self._channels)]
        )
        state.history[step.history_write] = mixed
        mixed = functional.silu(
            (pool[step.taps] * module.conv1d.weight[:, 0].T[:, None].float()).sum(0)
        )
        both, values = mixed.split([2 * module.key_dim, module.value_dim], dim=1)
        both = both.reshape(tokens, -1, module.head_k_dim)
        queries, keys = (
            (both * (both.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).flatten(1).chunk(2, dim=1)
        )
        decay = (-module.A_log.float().exp() * functional.softplus(decay + module.dt_bias)).exp()
        inputs = torch.cat(
            [queries * module.head_k_dim**-0.5, keys, values, decay, rate.sigmoid()], dim=1
        )

        seats = step.runs[:, 3].long()
        if step.any_fresh:
            state.matrices[seats] = torch.where(
                step.fresh[:, None, None, None], 0, state.matrices[seats]
            )
        scan = functools.partial(
            delta_rule, states=state.matrices, key_heads=module.num_k_heads, kernels=self._kernels
        )
        if self._most_drafts:
            scan(state.drafts, step.accepted_runs, most_rows=self._most_drafts)
            state.drafts[step.drafts_write] = inputs
        out = scan(inputs, step.runs, most_rows=step.most_rows).to(hidden_states.dtype)
        out = module.norm(out.view(-1, module.head_v_dim), gate.reshape(-1, module.head_v_dim))
        result: Tensor = module.out_proj(out.view(1, tokens, -1))
        return result


def _project(module: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Queries, keys and values side by side; the output gate; and the raw rates and decays."""
    if hasattr(module, "in_proj_qkvz"):  # Qwen3-Next interleaves them by head
        *parts, gate, rate, decay = module.fix_query_key_value_ordering(
            module.in_proj_qkvz(x), module.in_proj_ba(x)
        )
        mixed = torch.cat([part.flatten(2) for part in parts], dim=-1)
    else:
        mixed, gate, rate, decay = (
            module.in_proj_qkv(x),
            module.in_proj_z(x),
            module.in_proj_b(x),
            module.in_proj_a(x),
        )
    return mixed[0].float(), gate, rate[0].float(), decay[0].float()
