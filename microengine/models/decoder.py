"""The native decoder: an embedding, a list of layers, and an output layer."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from microengine_kernels.interface import Activation, Matrix, Ops

from ..batch import Batch, InputFormat
from ..weights.loader import Loader
from .cache import Caches
from .collectives import Collectives
from .layers.layer import ForwardContext, LayerFactory
from .model import Forward, Model

_EMBEDDING = "model.embed_tokens"
_HEAD = "lm_head"


class DecoderSpec(NamedTuple):
    """What a family makes of a config: all that is needed to build the decoder."""

    vocab_size: int
    hidden_size: int
    max_positions: int
    norm_eps: float
    tied: bool  # whether the output layer is the embedding
    layers: Sequence[LayerFactory]


class Decoder(Model):
    """Runs a family's layers, in order, on a backend's ops."""

    path = "native"

    def __init__(self, spec: DecoderSpec, load: Loader, collectives: Collectives) -> None:
        self.backend = load.backend
        self.precision = load.precision
        self.collectives = collectives
        self.input_format = InputFormat(media_width=spec.hidden_size)
        self._vocab_size = spec.vocab_size

        # The largest matrices come first, while there is room for a second copy.
        self.embedding, self.head = _load_embedding_and_head(spec, load)
        self.layers = [make_layer(load) for make_layer in spec.layers]
        self.final_norm = load.norm("model.norm", spec.hidden_size, spec.norm_eps)

        self.weight_bytes = sum(each.nbytes for each in load.destinations.values())
        self.cache_specs = [cache for layer in self.layers for cache in layer.cache_specs]
        self._last_cached_layer = [layer for layer in self.layers if layer.cache_specs][-1]

    def bind(self, caches: Caches) -> Forward:
        forward = self.backend.compile(functools.partial(self.forward, caches=caches))
        if self.collectives.shard.size == 1:
            return forward
        return functools.partial(self._forward_on_rank, forward)

    def forward(self, ops: Ops, caches: Caches) -> Activation:
        """Returns this rank's logits, `[output rows, vocabulary]`."""
        context = ForwardContext(ops, caches, self.collectives, self._last_cached_layer)
        hidden = ops.embed(self.embedding)
        if self.collectives.shard.size > 1:
            hidden = ops.reduce(hidden, self.collectives.all_reduce)
        for layer in self.layers:
            hidden = layer.forward(context, hidden)
        return ops.linear(hidden, self.head, norm=self.final_norm)

    def _forward_on_rank(self, forward: Forward, batch: Batch) -> Tensor:
        """Embeds only this rank's tokens, and gathers every rank's logits."""
        shard = self.collectives.shard
        token_ids = shard.local_ids(batch.token_ids, self._vocab_size)
        # The ranks' embeddings are summed, so only one may supply the media.
        media = batch.media if shard.rank == 0 else torch.zeros_like(batch.media)
        logits = forward(dataclasses.replace(batch, token_ids=token_ids, media=media))
        return self.collectives.gather_logits(logits, self._vocab_size)


def _load_embedding_and_head(spec: DecoderSpec, load: Loader) -> tuple[Matrix, Matrix]:
    """Loads both tables, as one matrix if they are tied.

    A tied checkpoint may store either or both. Two that differ are both used, as transformers does.
    """
    shape = (spec.vocab_size, spec.hidden_size)
    if not spec.tied:
        names = [_EMBEDDING, _HEAD]
    elif not load.has(_HEAD):
        names = [_EMBEDDING]
    elif not load.has(_EMBEDDING) or load.are_equal(_EMBEDDING, _HEAD, shape):
        names = [_HEAD]
    else:
        names = [_EMBEDDING, _HEAD]
    tables = [load.vocabulary_parallel(name, *shape) for name in names]
    return tables[0], tables[-1]
