"""The adapter: transformers' own decoder modules, on our cache, scheduler and sampler."""

import functools
from typing import Any

import torch
from torch import Tensor

from microengine_kernels import Backend, CpuKernels

from ...batch import Batch, InputFormat
from ...errors import one_line
from ...weights.precision import Precision
from ..cache import Caches, CacheSpec, PagedRows
from ..checkpoint import Checkpoint
from ..collectives import Collectives
from ..model import Expectation, Forward, Model
from ..registry import is_tested
from .attention import IMPLEMENTATION, AttentionModules, AttentionShape, PagedAttention, Probe
from .deltanet import DeltaNets, replace_deltanets
from .packing import move_to_backend

_EXPECTATION_TOKENS = 24
_MAX_HEAD_DIM = 512
_LAYER_TYPES = {"full_attention", "sliding_attention", "linear_attention"}


class Adapter(Model):
    """Takes over the decoder and the output layer of a transformers model."""

    path = "transformers"

    def __init__(
        self,
        checkpoint: Checkpoint,
        pretrained: Any,
        precision: Precision,
        backend: Backend,
        cpu_kernels: CpuKernels | None,
        collectives: Collectives,
        weight_bytes: int,
        keeps_hidden_states: bool,
    ) -> None:
        """With `keeps_hidden_states`, each token's last hidden state is cached for an MTP head."""
        self.backend = backend
        self.precision = precision
        self.collectives = collectives
        self.weight_bytes = weight_bytes
        self._vocab_size = checkpoint.vocab_size
        decoder = pretrained.get_decoder()
        self._config = decoder.config

        try:
            if not is_tested(checkpoint.config.model_type):
                self.expectation = _plain_forward_pass(pretrained, checkpoint.vocab_size)
            deltanets = replace_deltanets(decoder, cpu_kernels, collectives)
            shapes = _probe(decoder)
            _check_layers(
                self._config, [*shapes.values()], len(deltanets), checkpoint.max_positions
            )
        except Exception as error:  # the model's own code may raise anything
            raise checkpoint.unsupported(one_line(error)) from error

        self._attention = AttentionModules(shapes, backend, precision)
        specs: list[CacheSpec] = list(self._attention.cache_specs.values())
        self._deltanets = None
        if deltanets:
            self._deltanets = DeltaNets(deltanets)
            specs += self._deltanets.cache_specs
        self.hidden_states = PagedRows(self._config.hidden_size, precision.dtype)
        if keeps_hidden_states:
            specs.append(self.hidden_states)
        self.cache_specs = specs

        self.embedding = decoder.get_input_embeddings()
        self.decoder = move_to_backend(decoder, backend, precision)
        self._head = move_to_backend(pretrained.get_output_embeddings(), backend, precision)
        self.input_format = InputFormat()
        if checkpoint.media_kinds:
            stacked = getattr(pretrained.config.vision_config, "deepstack_visual_indexes", ())
            media_width = self._config.hidden_size * (1 + len(stacked))
            self.input_format = InputFormat(media_width=media_width, rope_axes=3)

    def bind(self, caches: Caches) -> Forward:
        return functools.partial(self._forward, caches)

    def logits(self, hidden: Tensor) -> Tensor:
        """Applies the output layer, with any scale and soft cap that the config declares."""
        logits = self.collectives.gather_logits(self._head(hidden), self._vocab_size)
        scale = getattr(self._config, "logit_scale", None) or 1
        scale /= getattr(self._config, "logits_scaling", 1)
        if scale != 1:
            logits = logits * scale
        cap = getattr(self._config, "final_logit_softcapping", None)
        if cap:
            logits = (logits / cap).tanh() * cap
        return logits

    @torch.no_grad()
    def _forward(self, caches: Caches, batch: Batch) -> Tensor:
        arguments = self._embed(batch)
        if self.input_format.rope_axes:
            arguments["position_ids"] = batch.rope_positions[:, None]
        else:
            arguments["position_ids"] = batch.positions.long()[None]
        if self._deltanets:
            arguments["recurrent"] = self._deltanets.begin(caches, batch)
        paged = PagedAttention(self._attention, caches, batch)
        hidden = self.decoder(**arguments, use_cache=False, paged=paged)[0][0]

        if self.hidden_states in caches:
            kept = caches[self.hidden_states].flatten(0, 1)
            kept.index_copy_(0, batch.attention.slot_mapping.long(), hidden.to(kept.dtype))
        return self.logits(hidden.index_select(0, batch.output_rows))

    def _embed(self, batch: Batch) -> dict[str, Any]:
        """Returns the decoder's arguments that carry the tokens and the media."""
        embeds = self.embedding(batch.token_ids.long())
        if batch.media_rows.shape[0] == 0:
            return {"inputs_embeds": embeds[None]}
        rows = batch.media_rows.long()
        media, *stacked = batch.media.to(embeds.dtype).split(embeds.shape[1], dim=1)
        arguments: dict[str, Any] = {"inputs_embeds": embeds.index_copy(0, rows, media)[None]}
        if stacked:  # Qwen3-Omni adds more features after its first layers
            filled = torch.zeros_like(batch.positions, dtype=torch.bool).index_fill(0, rows, True)
            arguments["visual_pos_masks"] = filled[None]
            arguments["deepstack_visual_embeds"] = stacked
        return arguments


def _plain_forward_pass(pretrained: Any, vocab_size: int) -> Expectation:
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(vocab_size, (1, _EXPECTATION_TOKENS), generator=generator)
    logits = pretrained(input_ids=ids, use_cache=False).logits
    return Expectation(ids[0].tolist(), logits[0].float())


def _probe(decoder: Any) -> dict[torch.nn.Module, AttentionShape]:
    """Switches the decoder to our attention, and returns the shape of each module that uses it."""
    decoder.config._attn_implementation = IMPLEMENTATION
    probe = Probe()
    decoder(input_ids=torch.zeros(1, 2, dtype=torch.int64), use_cache=False, paged=probe)
    return probe.shapes


def _check_layers(
    config: Any, shapes: list[AttentionShape], num_recurrent: int, context: int
) -> None:
    """Refuses what the adapter would get wrong in ways that a short trial does not show."""
    if not shapes or len(shapes) + num_recurrent != config.num_hidden_layers:
        raise ValueError(
            f"only {len(shapes)} of its {config.num_hidden_layers} layers "
            "use transformers' attention interface"
        )
    if getattr(config, "attention_chunk_size", None):
        raise ValueError("it has chunked attention (attention_chunk_size)")
    layer_types = getattr(config, "layer_types", None)
    unknown = set(layer_types or ()) - _LAYER_TYPES
    if unknown:
        raise ValueError(f"it has {min(unknown)} layers")

    window = getattr(config, "sliding_window", None)
    if window and window < context:
        declared = len(shapes) if layer_types is None else layer_types.count("sliding_attention")
        if declared != sum(shape.window is not None for shape in shapes):
            raise ValueError("its sliding_window is applied only through a mask")
    if max(shape.head_dim for shape in shapes) > _MAX_HEAD_DIM:
        raise ValueError(f"its heads are wider than {_MAX_HEAD_DIM}")
