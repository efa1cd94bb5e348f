"""A checkpoint's own multi-token-prediction (MTP) head, as a draft model."""

import functools

from microengine_kernels.interface import Activation, Ops

from ..core.batch import InputFormat
from ..weights.loader import Fused, Loader, WeightSlice
from .cache import Caches
from .decoder import Decoder, MtpSpec, cache_specs_of, last_for_all_rows
from .layers.layer import ForwardContext
from .model import Forward, Model


class MtpHead(Model):
    """Predicts token p + 2 from the target's hidden state at position p, and token p + 1.

    The target has no hidden state for a draft yet, so there the head's own output stands in.
    """

    path = "native"

    def __init__(self, spec: MtpSpec, load: Loader, target: Decoder) -> None:
        assert target.hidden_states
        self._target = target
        self._hidden_states = target.hidden_states
        self.backend = target.backend
        self.precision = target.precision
        self.collectives = target.collectives
        self.input_format = InputFormat(input_shift=1, rope_axes=target.spec.rope_axes)

        width = target.spec.hidden_size
        norms = target.spec.norms
        # The projection takes an embedding and a hidden state side by side.
        both = WeightSlice(f"{spec.projection}.weight", (width, 2 * width))
        self.from_embedding = load.matrix(Fused([both._replace(columns=slice(0, width))]))
        self.from_hidden = load.matrix(Fused([both._replace(columns=slice(width, None))]))
        self.embedding_norm = load.norm(spec.embedding_norm, width, norms)
        self.hidden_norm = load.norm(spec.hidden_norm, width, norms)
        self.layers = [make_layer(load) for make_layer in spec.layers]
        self.final_norm = load.norm(spec.final_norm, width, norms)

        # A step also reads the target's output layer.
        head_bytes = target.spec.vocab_size * width * self.precision.dtype.itemsize
        self.weight_bytes = load.num_bytes + head_bytes // self.collectives.shard.size
        self.cache_specs = cache_specs_of(self.layers, self._hidden_states)

    def bind(self, caches: Caches) -> Forward:
        return self._target.compile(functools.partial(self.forward, caches=caches))

    def forward(self, ops: Ops, caches: Caches) -> Activation:
        context = ForwardContext(ops, caches, self.collectives, last_for_all_rows(self.layers))
        kept = caches[self._hidden_states]
        embeddings = self._target.embed(context)
        hidden = ops.linear(embeddings, self.from_embedding, norm=self.embedding_norm)
        earlier = ops.load_rows(kept)
        hidden = ops.linear(earlier, self.from_hidden, norm=self.hidden_norm, add_to=hidden)
        for layer in self.layers:
            hidden = layer.forward(context, hidden)

        # The next draft reads these. The target overwrites them when it verifies the drafts.
        hidden = ops.norm(hidden, self.final_norm)
        ops.store_rows(hidden, kept, in_next_slots=True)
        return ops.linear(hidden, self._target.head)
