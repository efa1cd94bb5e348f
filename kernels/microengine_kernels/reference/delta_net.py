"""Gated DeltaNet in plain torch. `settings.DeltaNet` describes its input and its state."""

import torch
from torch import Tensor
from torch.nn import functional

from ..interface import Batch
from ..settings import MAX_STATE_DRAFTS, Convolution, DeltaNet
from .arithmetic import rms_norm
from .history import History

_LENGTH_EPS = 1e-6


class DeltaNetStep:
    """One layer's work on one batch. The last state slot takes the writes that are not wanted."""

    def __init__(self, layer: DeltaNet, states: Tensor, batch: Batch) -> None:
        self._layer = layer
        self._spare_slot = len(states) - 1
        matrix_shape = (layer.value_heads, layer.key_dim, -1)
        matrices = states[:, : layer.history_start].unflatten(1, matrix_shape)
        self._matrices = matrices[..., : layer.value_dim]
        history = states[:, layer.history_start : layer.drafts_start]
        self._history = History(history.unflatten(1, (layer.history_length, -1)), batch)
        drafts = states[:, layer.drafts_start : layer.count_index]
        self._drafts = drafts.unflatten(1, (MAX_STATE_DRAFTS, -1))
        self._counts = states[:, layer.count_index]

        paging = batch.attention
        self._most_tokens = int(paging.query_start_loc_cpu.diff().max())
        self._positions = batch.positions.long()
        self._seqs = paging.seq_indices.long()
        self._slots = paging.state_slots.long()
        self._first_rows = paging.query_start_loc[:-1].long()
        self._ends = paging.seq_lens.long()
        self._starts = self._ends - paging.query_start_loc.diff()
        self._known = paging.known_lens.long()

    def run(self, x: Tensor, most_drafts: int) -> Tensor:
        """`most_drafts` bounds the drafts that any sequence may have set aside."""
        layer = self._layer
        widths = [layer.mixed_width, layer.value_width, layer.value_heads, layer.value_heads]
        mixed, gates, rates, decays = x.float().split(widths, dim=1)
        convolution = Convolution(layer.convolution, layer.convolution_bias, silu=True)
        prepared = self._prepare(self._history.convolve(mixed, convolution), rates, decays)
        recalled = self._scan(prepared, most_drafts)
        self._set_drafts_aside(prepared)
        if layer.skips is not None:
            values = prepared[:, layer.mixed_width - layer.value_width : layer.mixed_width]
            recalled = recalled + values.unflatten(1, recalled.shape[1:]) * layer.skips[:, None]
        if layer.norm is not None:
            recalled = rms_norm(recalled, layer.norm)
        openings = gates.sigmoid() if layer.sigmoid_gates else functional.silu(gates)
        return recalled.flatten(1) * openings

    def _prepare(self, mixed: Tensor, rates: Tensor, decays: Tensor) -> Tensor:
        layer = self._layer
        steps = functional.softplus(decays + layer.decay_biases)
        decays = (-layer.decay_rates * steps).exp()
        if layer.skips is not None:
            return torch.cat([mixed, steps, decays], dim=1)
        both, values = mixed.split([layer.mixed_width - layer.value_width, layer.value_width], 1)
        both = both.unflatten(1, (-1, layer.key_dim))
        both = both * (both.square().sum(-1, keepdim=True) + _LENGTH_EPS).rsqrt()
        queries, keys = both.flatten(1).chunk(2, dim=1)
        queries = queries * layer.key_dim**-0.5
        return torch.cat([queries, keys, values, rates.sigmoid(), decays], dim=1)

    def _scan(self, prepared: Tensor, most_drafts: int) -> Tensor:
        """Takes all sequences through their rows together, one row of each at a time."""
        layer = self._layer
        resumes = self._starts > 0
        state = _choose(resumes, self._matrices[self._slots], prepared.new_zeros(()))
        num_accepted = torch.where(resumes, self._starts - self._counts[self._slots], 0)
        for depth in range(most_drafts):
            advanced, _ = self._advance(state, self._drafts[self._slots, depth])
            state = _choose(depth < num_accepted, advanced, state)

        # A sequence that has run out of rows goes on, and writes to a spare row at the end.
        spare_row = len(prepared)
        out = prepared.new_empty(spare_row + 1, layer.value_heads, layer.value_dim)
        kept = state
        for offset in range(self._most_tokens):
            rows = (self._first_rows + offset).clamp(max=spare_row - 1)
            state, recalled = self._advance(state, prepared[rows])
            out[torch.where(self._starts + offset < self._ends, rows, spare_row)] = recalled
            kept = _choose(self._starts + offset < self._known, state, kept)
        self._matrices[self._slots] = kept
        return out[:spare_row]

    def _advance(self, state: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
        """Moves what the state recalls for a key towards its value, and then asks for the query."""
        layer = self._layer
        key_width = layer.key_heads * layer.key_dim
        widths = [key_width, key_width, layer.value_width, layer.value_heads, layer.value_heads]
        query, key, value, rate, decay = row.split(widths, dim=1)
        query = self._for_each_value_head(query)
        key = self._for_each_value_head(key)
        value = value.unflatten(1, (layer.value_heads, -1))

        state = state * decay[..., None, None]
        if layer.skips is None:
            value = value - (state * key).sum(2)
        change = value * rate[..., None]
        state = state + key * change[:, :, None]
        return state, (state * query).sum(2)

    def _for_each_value_head(self, x: Tensor) -> Tensor:
        """Repeats queries or keys for the value heads that share them: `[seqs, heads, dim, 1]`."""
        layer = self._layer
        by_head = x.reshape(-1, layer.key_heads, layer.key_dim, 1)
        return by_head.repeat_interleave(layer.value_heads // layer.key_heads, 1)

    def _set_drafts_aside(self, prepared: Tensor) -> None:
        slots = self._slots[self._seqs]
        depths = self._positions - self._known[self._seqs]
        targets = torch.where(depths >= 0, slots, self._spare_slot)
        self._drafts[targets, depths.clamp(min=0)] = prepared
        self._counts[self._slots] = self._known.float()


def _choose(condition: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Returns, for each sequence, its first state if the condition holds, and else its second."""
    return torch.where(condition[:, None, None, None], first, second)
