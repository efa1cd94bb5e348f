"""transformers' own decoder modules on our cache, scheduler and sampler."""

import functools
from typing import Any

import torch
from torch import Tensor

from microengine_kernels import CpuKernels
from microengine_kernels.cpu.backend import CpuBackend
from microengine_kernels.interface import Backend

from ...errors import ModelLoadError, one_line
from ...weights.safetensors import Weights
from ...weights.shard import Shard
from ..checkpoint import Checkpoint
from ..model import Forward, Model
from . import deltanet
from .paged import IMPLEMENTATION, AttentionLayer, PagedCaches, Probe, Step
from .pretrained import packed, rounded_to_int8

# The test suite holds these to transformers. Any other must match its own plain forward pass at load.
TESTED = (
    *("gpt2", "gpt_neox", "phi3", "gemma2", "gemma3_text", "olmo2", "qwen3_moe", "deepseek_v3"),
    *("qwen3_next", "qwen3_5", "qwen3_5_moe", "qwen2_5_omni", "qwen3_omni_moe"),
)
_PROOF_TOKENS = 24


def unsupported(checkpoint: Checkpoint, reason: str) -> ModelLoadError:
    return ModelLoadError(
        f"{checkpoint.name} ({checkpoint.config.model_type}) is not supported: {reason}", "model"
    )


class Adapter(Model):
    path = "transformers"

    def __init__(
        self,
        checkpoint: Checkpoint,
        pretrained: Any,
        weights: Weights,
        backend: Backend,
        kernels: CpuKernels | None,
        shard: Shard,
    ) -> None:
        """Takes over the decoder and the output layer of `pretrained`."""
        self.backend, self.dtype, self.weight_bytes = backend, weights.dtype, weights.size
        self.decoder, self._head = pretrained.get_decoder(), pretrained.get_output_embeddings()
        self._config = config = self.decoder.config
        self.shard, self._vocab_size = shard, checkpoint.vocab_size
        self.embedding = self.decoder.get_input_embeddings()
        self.hidden_cache: Tensor | None = (
            None  # each position's last hidden state, if an MTP head wants it
        )
        self.keeps_hidden = False
        recurrent = [
            module
            for module in self.decoder.modules()
            if type(module).__name__ in deltanet.SUPPORTED
        ]
        try:
            if checkpoint.config.model_type not in TESTED:
                ids = torch.randint(
                    checkpoint.vocab_size,
                    (1, _PROOF_TOKENS),
                    generator=torch.Generator().manual_seed(0),
                )
                self.expected = (
                    ids[0].tolist(),
                    pretrained(input_ids=ids, use_cache=False).logits[0].float(),
                )
            self._deltanets = deltanet.DeltaNets(recurrent, kernels) if recurrent else None
            config._attn_implementation = IMPLEMENTATION
            self.decoder(
                input_ids=torch.zeros(1, 2, dtype=torch.int64),
                use_cache=False,
                step=(probe := Probe()),
            )
            _check_layers(
                config, list(probe.layers.values()), len(recurrent), checkpoint.max_positions
            )
        except Exception as error:  # the model's own code may raise anything
            raise unsupported(checkpoint, one_line(error)) from error
        self.seat_bytes = self._deltanets.seat_bytes if self._deltanets else 0
        self._caches = PagedCaches(probe.layers, backend, weights.cache_dtype, weights.dtype)
        self.cache_dtype, self.token_bytes = self._caches.dtype, self._caches.token_bytes
        self.decoder, self._head = self.place(self.decoder), self.place(self._head)
        if checkpoint.media_kinds:
            self.rope_axes = 3
            stacked = len(getattr(pretrained.config.vision_config, "deepstack_visual_indexes", ()))
            self.media_width = config.hidden_size * (1 + stacked)

    def place(self, module: Any) -> Any:
        if isinstance(self.backend, CpuBackend):
            return packed(module, self.backend)
        return (rounded_to_int8(module) if self.backend.int8 else module).to(self.backend.device)

    def bind(self, num_blocks: int, block_size: int, num_seats: int) -> Forward:
        self.kv_cache = self._caches.allocate(num_blocks, block_size)
        if self._deltanets:
            self._deltanets.allocate(num_seats, self.backend.device)
        if self.keeps_hidden:
            shape = num_blocks * block_size, self._config.hidden_size
            self.hidden_cache = torch.empty(shape, dtype=self.dtype, device=self.backend.device)
        return self._forward

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.shard.join_logits(self._head(hidden), self._vocab_size)
        scale = (getattr(self._config, "logit_scale", None) or 1) / getattr(
            self._config, "logits_scaling", 1
        )
        logits = logits if scale == 1 else logits * scale
        cap = getattr(self._config, "final_logit_softcapping", None)
        return (logits / cap).tanh() * cap if cap else logits

    @torch.no_grad()
    def _forward(self, batch: Any) -> Tensor:
        embeds, extra = self.embedding(batch.token_ids.long()), {}
        if batch.media_rows.shape[0]:
            rows, (own, *stacked) = (
                batch.media_rows.long(),
                batch.media.to(embeds.dtype).split(embeds.shape[1], dim=1),
            )
            embeds = embeds.index_copy(0, rows, own)
            if stacked:  # Qwen3-Omni adds more features after its first layers
                filled = torch.zeros_like(batch.positions, dtype=torch.bool).index_fill(
                    0, rows, True
                )
                extra = {"visual_pos_masks": filled[None], "deepstack_visual_embeds": stacked}
        if self._deltanets:
            extra["recurrent"] = self._deltanets.begin(batch)
        positions = (
            batch.rope_positions[:, None] if self.rope_axes else batch.positions.long()[None]
        )
        run = functools.partial(
            self.decoder, use_cache=False, step=Step(batch, self._caches), **extra
        )
        hidden = run(inputs_embeds=embeds[None], position_ids=positions)[0][0]
        if self.hidden_cache is not None:
            self.hidden_cache.index_copy_(
                0, batch.attention.slot_mapping.long(), hidden.to(self.dtype)
            )
        return self.logits(hidden.index_select(0, batch.output_rows))


def _check_layers(
    config: Any, layers: list[AttentionLayer], num_recurrent: int, context: int
) -> None:
    """These faults would not show in a short trial."""
    if len(layers) + num_recurrent != config.num_hidden_layers or not layers:
        raise ValueError(
            f"only {len(layers)} of its {config.num_hidden_layers} layers use transformers' attention interface"
        )
    if getattr(config, "attention_chunk_size", None):
        raise ValueError("it has chunked attention (attention_chunk_size)")
    kinds, window = getattr(config, "layer_types", None), getattr(config, "sliding_window", None)
    if other := set(kinds or ()) - {"full_attention", "sliding_attention", "linear_attention"}:
        raise ValueError(f"it has {min(other)} layers")
    windowed = len(layers) if kinds is None else kinds.count("sliding_attention")
    if (
        window
        and window < context
        and windowed != sum(layer.window is not None for layer in layers)
    ):
        raise ValueError("its sliding_window is applied only through a mask")
    if max(layer.width for layer in layers) > 512:
        raise ValueError("its heads are wider than 512")
