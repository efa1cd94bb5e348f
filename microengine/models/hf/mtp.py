"""A checkpoint's own multi-token-prediction (MTP) head, as a draft model."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import MtpModel

from ...batch import Batch, InputFormat
from ...errors import ModelLoadError, one_line
from ..cache import Caches
from ..checkpoint import Checkpoint
from ..model import Forward, Model
from ..registry import names_where
from .adapter import Adapter
from .attention import IMPLEMENTATION, AttentionModules, PagedAttention, Probe
from .packing import move_to_backend
from .pretrained import quietly


def load_mtp(checkpoint: Checkpoint, pretrained: Any) -> Any:
    """Returns transformers' MTP module. Call it before the adapter takes `pretrained` over."""
    if checkpoint.family.mtp is None:
        names = names_where(lambda family: family.mtp)
        message = f"speculation='mtp' needs one of {names}, not {checkpoint.config.model_type}"
        raise ModelLoadError(message, "speculation")

    # transformers reads these to find the head's weights.
    config = pretrained.config.get_text_config()
    config.num_mtp_layers = 1
    if checkpoint.family.mtp == "extra_layer":
        pattern = rf"model\.layers\.{config.num_hidden_layers}.*"
        pretrained._keys_to_ignore_on_load_unexpected = [pattern]
    else:
        config.mtp_layer_types = ["full_attention"]
    try:
        with quietly():
            return MtpModel.from_pretrained(pretrained).eval().requires_grad_(False)
    except Exception as error:  # transformers raises many unrelated types
        message = f"{checkpoint.name} has no usable MTP head: {one_line(error)}"
        raise ModelLoadError(message, "speculation") from error


class MtpHead(Model):
    """Predicts token p + 2 from the target's hidden state at position p, and token p + 1.

    The target has no hidden state for a draft yet, so there the head's own output stands in.
    """

    path = "transformers"
    input_format = InputFormat(input_shift=1)

    def __init__(self, module: Any, target: Adapter) -> None:
        self._target = target
        self.backend = target.backend
        self.precision = target.precision
        self.collectives = target.collectives
        layer = module.layers[0]
        parameters = [*layer.parameters(), module.shared_head.weight]
        self.weight_bytes = sum(parameter.nbytes for parameter in parameters)

        module.config._attn_implementation = IMPLEMENTATION
        self._layer = move_to_backend(layer, self.backend, self.precision)
        positions = torch.arange(2, device=self.backend.device)
        embeds = target.embedding(torch.zeros_like(positions))
        probe = Probe()
        self._run_layer(embeds, embeds, positions, probe)
        self._attention = AttentionModules(probe.shapes, self.backend, self.precision)
        self.cache_specs = [*self._attention.cache_specs.values(), target.hidden_states]

    def bind(self, caches: Caches) -> Forward:
        return functools.partial(self._forward, caches)

    @torch.no_grad()
    def _forward(self, caches: Caches, batch: Batch) -> Tensor:
        metadata = batch.attention
        kept = caches[self._target.hidden_states]  # [blocks, block size, width]
        embeds = self._target.embedding(batch.token_ids.long())
        positions = batch.positions.long() + 1
        previous = kept.flatten(0, 1).index_select(0, metadata.slot_mapping).to(embeds.dtype)
        paged = PagedAttention(self._attention, caches, batch)
        rows = batch.output_rows.long()
        hidden = self._run_layer(embeds, previous, positions, paged)[rows]

        # The next draft reads these. The target overwrites them when it verifies the drafts.
        block_size = kept.shape[1]
        seqs = torch.searchsorted(metadata.query_start_loc.long(), rows, right=True) - 1
        blocks = metadata.block_tables[seqs, positions[rows] // block_size]
        slots = blocks * block_size + positions[rows] % block_size
        kept.flatten(0, 1).index_copy_(0, slots, hidden.to(kept.dtype))
        return self._target.logits(hidden)

    def _run_layer(
        self, embeds: Tensor, hidden: Tensor, positions: Tensor, paged: PagedAttention | Probe
    ) -> Tensor:
        rotary = self._target.decoder.rotary_emb
        position_ids = positions[None]
        if hasattr(rotary, "mrope_section"):
            position_ids = positions.expand(3, 1, -1)
        result: Tensor = self._layer(
            embeds[None],
            hidden[None],
            position_embeddings=rotary(embeds[None], position_ids),
            attention_mask=None,
            position_ids=None,
            cache=None,
            paged=paged,
        )
        return result[0]
