"""A checkpoint's own multi-token-prediction head, as a draft model."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import MtpModel

from ...errors import ModelLoadError, one_line
from ..checkpoint import Checkpoint
from ..model import Forward, Model
from .adapter import Adapter
from .paged import IMPLEMENTATION, PagedCaches, Probe, Step
from .pretrained import quietly

_FAMILIES = ("qwen3_next", "qwen3_5", "qwen3_5_moe", "deepseek_v3")


def load_mtp(checkpoint: Checkpoint, pretrained: Any) -> Any:
    """transformers' module. Call it before the adapter takes `pretrained` over."""
    kind, config = checkpoint.config.model_type, pretrained.config.get_text_config()
    if kind not in _FAMILIES:
        raise ModelLoadError(
            f"speculation='mtp' needs one of {', '.join(_FAMILIES)}, not {kind}", "speculation"
        )
    config.num_mtp_layers = 1
    if kind == "deepseek_v3":  # it stores the head as one more layer
        pretrained._keys_to_ignore_on_load_unexpected = [
            rf"model\.layers\.{config.num_hidden_layers}.*"
        ]
    else:
        config.mtp_layer_types = ["full_attention"]
    try:
        with quietly():
            return MtpModel.from_pretrained(pretrained).eval().requires_grad_(False)
    except Exception as error:  # transformers raises many unrelated types
        raise ModelLoadError(
            f"{checkpoint.name} has no usable MTP head: {one_line(error)}", "speculation"
        ) from error


class MtpHead(Model):
    """Position p joins the target's hidden state there with token p + 1. For a draft, its own output stands in."""

    path, reads_ahead = "transformers", True

    def __init__(self, module: Any, target: Adapter) -> None:
        self._target, self.backend, self.dtype = target, target.backend, target.dtype
        self.shard = target.shard
        layer, width = module.layers[0], module.config.hidden_size
        self.weight_bytes = sum(
            parameter.nbytes for parameter in (*layer.parameters(), module.shared_head.weight)
        )
        module.config._attn_implementation = IMPLEMENTATION
        self._layer = target.place(layer)
        embeds = target.embedding(torch.zeros(2, dtype=torch.int64, device=self.backend.device))
        self._run(embeds, embeds, torch.arange(2, device=self.backend.device), probe := Probe())
        self._caches = PagedCaches(probe.layers, self.backend, target.cache_dtype, self.dtype)
        self.cache_dtype, self.token_bytes = (
            self._caches.dtype,
            self._caches.token_bytes + width * self.dtype.itemsize,
        )
        target.keeps_hidden = True

    def bind(self, num_blocks: int, block_size: int, num_seats: int) -> Forward:
        self.kv_cache, self._block_size = self._caches.allocate(num_blocks, block_size), block_size
        return self._forward

    def _run(self, embeds: Tensor, hidden: Tensor, positions: Tensor, step: Step | Probe) -> Tensor:
        rotary = self._target.decoder.rotary_emb
        axes = positions.expand(3, 1, -1) if hasattr(rotary, "mrope_section") else positions[None]
        result: Tensor = self._layer(
            embeds[None], hidden[None], rotary(embeds[None], axes), None, None, None, step=step
        )
        return result[0]

    @torch.no_grad()
    def _forward(self, batch: Any) -> Tensor:
        paging, known, rows = batch.attention, self._target.hidden_cache, batch.output_rows.long()
        assert known is not None
        embeds, positions = (
            self._target.embedding(batch.token_ids.long()),
            batch.positions.long() + 1,
        )
        before = known.index_select(0, paging.slot_mapping).to(embeds.dtype)
        hidden = self._run(embeds, before, positions, Step(batch, self._caches))[rows]
        # The target overwrites these when it verifies the drafts.
        seqs, at = (
            torch.searchsorted(paging.query_start_loc.long(), rows, right=True) - 1,
            positions[rows],
        )
        slots = (
            paging.block_tables[seqs, at // self._block_size] * self._block_size
            + at % self._block_size
        )
        known.index_copy_(0, slots, hidden.to(known.dtype))
        return self._target.logits(hidden)
