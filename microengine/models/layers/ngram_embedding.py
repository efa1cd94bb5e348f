"""Qwen4's embeddings of the n-grams that end at each token.

Each head hashes an n-gram to one row of a table that is far too large for memory. So the table
stays in its file, and the host reads the rows that a step needs.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from microengine_kernels.interface import Activation, Batch
from microengine_kernels.reference.history import History
from microengine_kernels.settings import MAX_STATE_DRAFTS, Convolution

from ...errors import ModelLoadError
from ...weights.loader import Loader
from ..cache import SequenceState
from .layer import ForwardContext
from .streams import StreamsConfig


class NgramConfig(NamedTuple):
    streams: StreamsConfig
    longest: int  # of the n-grams; the shortest has 2 tokens
    heads_per_length: int
    width: int  # of all heads' rows together
    num_taps: int
    eos_token_id: int  # which stands for every token before a text's start


class _Table:
    def __init__(self, load: Loader, name: str, config: NgramConfig) -> None:
        self._config = config
        num_heads = (config.longest - 1) * config.heads_per_length
        self._multipliers = load.integers(f"{name}.layer_multipliers", config.longest)
        sizes = load.integers(f"{name}.ngram_heads_vocab_sizes", num_heads)
        offsets = load.integers(f"{name}.ngram_heads_offsets", num_heads)
        self._rows = load.mapped_table(f"{name}.ngram_embedding", config.width // num_heads)
        for size, offset in zip(sizes, offsets, strict=True):
            if not 0 <= offset < offset + size <= self._rows.height:
                raise ModelLoadError(f"the heads of {name} do not lie within its table", "model")
        self._sizes, self._offsets = torch.tensor([sizes, offsets]).view(2, config.longest - 1, -1)

    def look_up(self, states: Tensor, batch: Batch) -> Tensor:
        eos = self._config.eos_token_id
        history = History(states, batch)
        # A history gives 0 before a sequence's start, so it holds each token's difference from EOS.
        differences = (batch.token_ids - eos).float()[:, None]
        latest = [history.earlier(differences, back) for back in range(self._config.longest)]
        history.remember(differences)

        ngrams = torch.cat(latest, dim=1).cpu().long()
        ngrams[:, 1:] *= (ngrams[:, 1:] != 0).cumprod(1)  # none reaches back past an EOS
        hashes = (ngrams[:, :1] + eos) * self._multipliers[0]
        rows = []
        for back in range(1, self._config.longest):
            hashes = hashes ^ (ngrams[:, back, None] + eos) * self._multipliers[back]
            rows.append(hashes % self._sizes[back - 1] + self._offsets[back - 1])
        return self._rows.read(torch.cat(rows, dim=1).flatten()).view(len(ngrams), -1)


class NgramEmbedding:
    """Adds a value to each stream as far as a key matches it, and adds a convolution of that."""

    def __init__(self, load: Loader, prefix: str, config: NgramConfig) -> None:
        name = f"{prefix}.ple"
        streams = config.streams
        total = streams.num_streams * streams.width
        self.count = streams.num_streams
        self.width = config.width
        self.table = _Table(load, f"{name}.ple_embedding", config)
        self.key = load.matrix(load.projection(f"{name}.key_proj", (total, config.width)))
        self.value = load.matrix(
            load.projection(f"{name}.value_proj", (streams.width, config.width))
        )
        self.key_norm = load.norm(f"{name}.norm_key", total, streams.norms)
        self.query_norm = load.norm(f"{name}.norm_query", total, streams.norms)
        self.convolution_norm = load.norm(f"{name}.norm_conv", total, streams.norms)
        weights = load.floats(f"{name}.conv1d.weight", total, 1, config.num_taps)[:, 0].T
        self.convolution = Convolution(load.to_device(weights), dilation=config.longest, silu=True)

        self.tokens = SequenceState((config.longest - 1 + MAX_STATE_DRAFTS, 1), torch.float32)
        self.inputs = SequenceState((self.convolution.history_length, total), torch.float32)
        self.cache_specs = [self.tokens, self.inputs]

    def forward(self, context: ForwardContext, hidden: Activation) -> Activation:
        ops = context.ops
        count = self.count
        embeddings = ops.host_rows(
            self.width, functools.partial(self.table.look_up, context.caches[self.tokens])
        )
        keys = ops.norm(ops.linear(embeddings, self.key), self.key_norm, groups=count)
        gates = ops.stream_scores(keys, ops.norm(hidden, self.query_norm, groups=count), count)
        values = ops.scale(ops.linear(embeddings, self.value), 0.5)  # `to_streams` doubles them
        normalized = ops.norm(
            ops.to_streams(values, count, gates), self.convolution_norm, groups=count
        )
        hidden = ops.to_streams(values, count, gates, add_to=hidden)
        return ops.convolve(
            normalized, self.convolution, context.caches[self.inputs], add_to=hidden
        )
