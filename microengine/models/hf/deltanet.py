"""Gated DeltaNet layers (Qwen3-Next, Qwen3.5) on packed batches, with state for each sequence.

The state never takes in a draft. Drafts' inputs are set aside, and the next step folds in those
that were accepted, so nothing is ever rolled back.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from microengine_kernels import CpuKernels
from microengine_kernels.delta_rule import delta_rule

from ...batch import Batch
from ..cache import MAX_STATE_DRAFTS, Caches, SequenceState
from ..collectives import Collectives

_MODULE_CLASSES = ("Qwen3NextGatedDeltaNet", "Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")


class RecurrentBatch(NamedTuple):
    """Where a batch reads and writes the state, for every layer alike."""

    caches: Caches
    state_slots: Tensor  # [seqs]
    # [kernel size, tokens]: the convolution's inputs, as rows of the batch's tokens, followed by
    # each sequence's history and then one row of zeros.
    taps: Tensor
    history_read: Tensor  # [seqs * (kernel size - 1)], rows of the history
    history_write: Tensor  # [tokens]
    drafts_write: Tensor  # [tokens], rows of the drafts that are set aside
    fresh: Tensor | None  # [seqs], true where a sequence starts; None if none does
    accepted_runs: Tensor  # the delta rule's runs over the drafts that were accepted
    most_drafts: int
    runs: Tensor  # its runs over this batch's tokens
    most_tokens: int


class DeltaNet(nn.Module):
    """Runs the weights of one of transformers' DeltaNet modules on a packed batch."""

    def __init__(
        self, module: Any, cpu_kernels: CpuKernels | None, collectives: Collectives
    ) -> None:
        super().__init__()
        self.weights = module
        self._cpu_kernels = cpu_kernels
        self._collectives = collectives
        self.history_length: int = module.conv_kernel_size - 1 + MAX_STATE_DRAFTS
        matrix_shape = (module.num_v_heads, module.head_k_dim, module.head_v_dim)
        input_width = module.conv_dim + 2 * module.num_v_heads
        self.matrices = SequenceState(matrix_shape, torch.float32)
        # The convolution's latest inputs, in a ring that is indexed by position.
        self.history = SequenceState((self.history_length, module.conv_dim), torch.float32)
        self.drafts = SequenceState((MAX_STATE_DRAFTS, input_width), torch.float32)

    def forward(
        self, hidden_states: Tensor, recurrent: RecurrentBatch | None = None, **_: Any
    ) -> Tensor:
        if recurrent is None:  # the adapter is only probing for attention
            return hidden_states
        module = self.weights
        mixed, gate, rate, decay = self._project(hidden_states)
        mixed = self._convolve(mixed, recurrent)
        out = self._scan(self._delta_rule_inputs(mixed, rate, decay), recurrent)
        out = out.to(hidden_states.dtype).view(-1, module.head_v_dim)
        out = module.norm(out, gate.reshape(-1, module.head_v_dim))
        out = module.out_proj(out.view(1, hidden_states.shape[1], -1))
        return self._collectives.all_reduce(out)

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns queries, keys and values side by side, the output gate, rates and decays."""
        module = self.weights
        if hasattr(module, "in_proj_qkvz"):  # Qwen3-Next interleaves them by head
            *parts, gate, rate, decay = module.fix_query_key_value_ordering(
                module.in_proj_qkvz(x), module.in_proj_ba(x)
            )
            mixed = torch.cat([part.flatten(2) for part in parts], dim=-1)
        else:
            mixed = module.in_proj_qkv(x)
            gate = module.in_proj_z(x)
            rate = module.in_proj_b(x)
            decay = module.in_proj_a(x)
        return mixed[0].float(), gate, rate[0].float(), decay[0].float()

    def _convolve(self, mixed: Tensor, recurrent: RecurrentBatch) -> Tensor:
        history = recurrent.caches[self.history].flatten(0, 1)
        zeros = mixed.new_zeros(1, mixed.shape[1])
        sources = torch.cat([mixed, history[recurrent.history_read], zeros])
        history[recurrent.history_write] = mixed
        kernel = self.weights.conv1d.weight[:, 0].T[:, None].float()
        return functional.silu((sources[recurrent.taps] * kernel).sum(0))

    def _delta_rule_inputs(self, mixed: Tensor, rate: Tensor, decay: Tensor) -> Tensor:
        module = self.weights
        both, values = mixed.split([2 * module.key_dim, module.value_dim], dim=1)
        both = both.reshape(len(mixed), -1, module.head_k_dim)
        both = both * (both.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        queries, keys = both.flatten(1).chunk(2, dim=1)
        queries = queries * module.head_k_dim**-0.5
        decay = (-module.A_log.float().exp() * functional.softplus(decay + module.dt_bias)).exp()
        return torch.cat([queries, keys, values, decay, rate.sigmoid()], dim=1)

    def _scan(self, inputs: Tensor, recurrent: RecurrentBatch) -> Tensor:
        matrices = recurrent.caches[self.matrices]
        slots = recurrent.state_slots
        key_heads = self.weights.num_k_heads
        kernels = self._cpu_kernels
        if recurrent.fresh is not None:
            matrices[slots] = torch.where(recurrent.fresh[:, None, None, None], 0, matrices[slots])
        if recurrent.most_drafts:
            drafts = recurrent.caches[self.drafts].flatten(0, 1)
            accepted = recurrent.accepted_runs
            delta_rule(drafts, accepted, matrices, key_heads, recurrent.most_drafts, kernels)
            drafts[recurrent.drafts_write] = inputs
        runs = recurrent.runs
        return delta_rule(inputs, runs, matrices, key_heads, recurrent.most_tokens, kernels)


def replace_deltanets(
    decoder: nn.Module, cpu_kernels: CpuKernels | None, collectives: Collectives
) -> list[DeltaNet]:
    """Puts a `DeltaNet` in the place of each of transformers' modules, and returns them."""
    layers = []
    for path, module in list(decoder.named_modules()):
        if type(module).__name__ in _MODULE_CLASSES:
            layers.append(DeltaNet(module, cpu_kernels, collectives))
            decoder.set_submodule(path, layers[-1])
    return layers


class DeltaNets:
    """Works out, once a step and on the device, the indices that all DeltaNet layers share."""

    def __init__(self, layers: list[DeltaNet]) -> None:
        self._kernel_size: int = layers[0].weights.conv_kernel_size
        self._history_length = layers[0].history_length
        self._num_folded = SequenceState((), torch.int64)  # positions that the matrices hold
        self._most_drafts = 0  # in any step so far, which bounds how many can have been accepted
        self.cache_specs = [self._num_folded]
        for layer in layers:
            self.cache_specs += [layer.matrices, layer.history, layer.drafts]

    def begin(self, caches: Caches, batch: Batch) -> RecurrentBatch:
        metadata = batch.attention
        bounds = metadata.query_start_loc.long()
        starts = metadata.num_computed_tokens.long()
        ends = metadata.seq_lens.long()
        known = metadata.known_lens.long()
        slots = metadata.state_slots.long()
        positions = batch.positions.long()
        rows = torch.arange(len(positions), device=positions.device)
        seq = torch.searchsorted(bounds, rows, right=True) - 1  # of each token
        num_folded = caches[self._num_folded]
        spare_slot = len(num_folded) - 1  # takes the writes that are not wanted

        # The convolution reads this many positions back: from the batch, the history, or zeros.
        reach = self._kernel_size - 1
        back = torch.arange(reach, -1, -1, device=positions.device)[:, None]
        wanted = positions - back
        in_history = len(rows) + (seq + 1) * reach + wanted - starts[seq]
        taps = torch.where(wanted >= starts[seq], rows - back, in_history)
        taps = torch.where(wanted < 0, len(rows) + len(ends) * reach, taps)

        ring = self._history_length
        history_read = slots[:, None] * ring + (starts[:, None] - back[:-1, 0]) % ring
        in_ring = slots[seq] * ring + positions % ring
        history_write = torch.where(positions >= ends[seq] - ring, in_ring, spare_slot * ring)

        depth = positions - known[seq]  # a draft's place among the drafts; negative for the rest
        set_aside = slots[seq] * MAX_STATE_DRAFTS + depth
        drafts_write = torch.where(depth >= 0, set_aside, spare_slot * MAX_STATE_DRAFTS)
        accepted = torch.where(starts > 0, starts - num_folded[slots], 0)
        accepted = accepted.clamp(0, self._most_drafts)
        num_folded[slots] = known

        num_drafts = metadata.seq_lens_cpu - metadata.known_lens_cpu
        self._most_drafts = max(self._most_drafts, int(num_drafts.max()))
        query_lens = metadata.query_start_loc_cpu.diff()
        any_fresh = bool((query_lens == metadata.seq_lens_cpu).any())
        return RecurrentBatch(
            caches=caches,
            state_slots=slots,
            taps=taps,
            history_read=history_read.flatten(),
            history_write=history_write,
            drafts_write=drafts_write,
            fresh=starts == 0 if any_fresh else None,
            accepted_runs=_runs(slots * MAX_STATE_DRAFTS, accepted, kept=accepted, slots=slots),
            most_drafts=self._most_drafts,
            runs=_runs(bounds[:-1], ends - starts, kept=known - starts, slots=slots),
            most_tokens=int(query_lens.max()),
        )


def _runs(first_rows: Tensor, counts: Tensor, kept: Tensor, slots: Tensor) -> Tensor:
    """Returns the `runs` argument of `delta_rule`."""
    return torch.stack([first_rows, counts, kept, slots], dim=1).int()
