"""The native decoder: an embedding, a list of layers, and an output layer."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from microengine_kernels.interface import Activation, Loras, Matrix, Ops

from ..core.batch import Batch, InputFormat
from ..weights.loader import Loader, NormStyle
from .cache import Caches, CacheSpec, PagedRows
from .collectives import Collectives
from .layers.deep_stack import DeepStack
from .layers.layer import ForwardContext, Layer, LayerFactory
from .model import Forward, Model

_EMBEDDING = "model.embed_tokens"
_HEAD = "lm_head"


class MtpSpec(NamedTuple):
    """The names of a multi-token-prediction head's own weights, and its layers."""

    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str
    layers: Sequence[LayerFactory]


class DecoderSpec(NamedTuple):
    """What a family makes of a config: all that is needed to build the decoder."""

    vocab_size: int
    hidden_size: int
    max_positions: int
    norms: NormStyle
    tied: bool  # whether the output layer is the embedding
    layers: Sequence[LayerFactory]
    embedding_scale: float | None = None  # of the tokens' embeddings
    input_scale: float = 1.0  # of the first layer's input, with any media in it
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    rope_axes: int = 0  # of its positions, if it has M-RoPE
    mtp: MtpSpec | None = None
    why_unsplit: str | None = None  # why it cannot be split over ranks, if it cannot
    final_norm: bool = True  # or else its last layer does that work
    mapped_weights: int = 0  # about how many stay in their files
    has_outliers: bool = False  # whether its trained models need `Precision.has_outliers`


class Decoder(Model):
    """Runs a family's layers, in order, on a backend's ops."""

    path = "native"

    def __init__(
        self, spec: DecoderSpec, load: Loader, collectives: Collectives, for_mtp: bool = False
    ) -> None:
        """With `for_mtp`, each token's last hidden state is cached for an MTP head to read."""
        self.spec = spec
        self.backend = load.backend
        self.precision = load.precision
        self.collectives = collectives

        # The largest matrices come first, while there is room for a second copy.
        self.embedding, self.head = _load_embedding_and_head(spec, load)
        self.layers = [make_layer(load) for make_layer in spec.layers]
        self.final_norm = None
        if spec.final_norm:
            self.final_norm = load.norm("model.norm", spec.hidden_size, spec.norms)
        self.weight_bytes = load.num_bytes
        self.has_mapped_tables = spec.mapped_weights > 0
        self._load = load

        media_parts = 1 + sum(isinstance(layer, DeepStack) for layer in self.layers)
        self.input_format = InputFormat(
            media_width=media_parts * spec.hidden_size, rope_axes=spec.rope_axes
        )
        self.hidden_states = PagedRows(spec.hidden_size, torch.float32) if for_mtp else None
        self.cache_specs = cache_specs_of(self.layers, self.hidden_states)

    def bind(self, caches: Caches, loras: Loras | None = None) -> Forward:
        """Without `loras`, every sequence is run on the base model."""
        return self.compile(functools.partial(self.forward, caches=caches), loras)

    def stored_vocabulary(self, name: str) -> Tensor:
        """Reads the embedding or the output layer from the checkpoint again, in float32."""
        names = [f"{_EMBEDDING}.weight", f"{_HEAD}.weight"]
        if name not in self._load:  # they are tied, and only the other is stored
            (name,) = set(names) - {name}
        return self._load.floats(name, self.spec.vocab_size, self.spec.hidden_size)

    def forward(self, ops: Ops, caches: Caches) -> Activation:
        """Returns this rank's logits, `[output rows, vocabulary]`."""
        last = None if self.hidden_states else last_for_all_rows(self.layers)
        context = ForwardContext(ops, caches, self.collectives, last)
        hidden = ops.place_media(self.embed(context), part=0)
        if self.spec.input_scale != 1:
            hidden = ops.scale(hidden, self.spec.input_scale)
        for layer in self.layers:
            hidden = layer.forward(context, hidden)

        if self.hidden_states and self.final_norm:
            ops.store_rows(ops.norm(hidden, self.final_norm), caches[self.hidden_states])
            hidden = ops.select_outputs(hidden)
        logits = ops.linear(hidden, self.head, norm=self.final_norm)
        if self.spec.logit_scale != 1:
            logits = ops.scale(logits, self.spec.logit_scale)
        if self.spec.logit_softcap:
            logits = ops.soft_cap(logits, self.spec.logit_softcap)
        return logits

    def embed(self, context: ForwardContext) -> Activation:
        embeddings = context.end_sum(None, context.ops.embed(self.embedding))
        if self.spec.embedding_scale is None:
            return embeddings
        return context.ops.scale(embeddings, self.precision.rounded(self.spec.embedding_scale))

    def compile(self, forward: Callable[[Ops], Activation], loras: Loras | None = None) -> Forward:
        """Makes a pass that begins with `embed` and ends with `head` callable on batches."""
        compiled = self.backend.compile(forward, loras)
        if self.collectives.shard.size == 1:
            return compiled
        return functools.partial(self._forward_on_rank, compiled)

    def _forward_on_rank(self, forward: Forward, batch: Batch) -> Tensor:
        """Embeds only this rank's tokens, and gathers every rank's logits."""
        token_ids = self.collectives.shard.local_ids(batch.token_ids, self.spec.vocab_size)
        logits = forward(dataclasses.replace(batch, token_ids=token_ids))
        return self.collectives.gather_logits(logits, self.spec.vocab_size)


def cache_specs_of(layers: Sequence[Layer], extra: CacheSpec | None) -> list[CacheSpec]:
    specs = [spec for layer in layers for spec in layer.cache_specs]
    return [*specs, extra] if extra else specs


def last_for_all_rows(layers: Sequence[Layer]) -> Layer:
    """Returns the layer after which only the rows that need logits are computed."""
    return [layer for layer in layers if layer.cache_specs or isinstance(layer, DeepStack)][-1]


def _load_embedding_and_head(spec: DecoderSpec, load: Loader) -> tuple[Matrix, Matrix]:
    """Loads both tables, as one matrix if they are tied.

    A tied checkpoint may store either or both. Two that differ are both used, as transformers does.
    """
    shape = (spec.vocab_size, spec.hidden_size)
    if not spec.tied:
        names = [_EMBEDDING, _HEAD]
    elif f"{_HEAD}.weight" not in load:
        names = [_EMBEDDING]
    elif f"{_EMBEDDING}.weight" not in load or load.are_equal(_EMBEDDING, _HEAD, shape):
        names = [_HEAD]
    else:
        names = [_EMBEDDING, _HEAD]
    tables = [load.vocabulary_parallel(name, *shape) for name in names]
    return tables[0], tables[-1]
