"""A model on its device, with its KV cache."""

import functools
from collections import abc

import torch
from torch import Tensor

from microengine_kernels import gpu, select_backend

from ..config import EngineConfig
from ..models.checkpoint import Checkpoint
from ..models.decoder import Decoder
from ..models.weights import Weights
from ..scheduler.plan import Plan
from ..scheduler.sequence import Sequence
from ..transfer import Words
from .attention import AttentionState
from .batch import Batch, build_batch
from .devices import Placement
from .graphs import Graphs
from .memory import check_weights_fit


class Runner:
    """It can run once `allocate` has given it a cache."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, placement: Placement) -> None:
        spec, weights = checkpoint.spec, Weights(checkpoint.weight_files, config.dtype)
        check_weights_fit(weights.size, placement.device)
        self.placement, self.backend = placement, select_backend(placement.device, placement.cpu_kernels)
        self._decoder = Decoder(spec, weights, self.backend)
        self.vocab_size, self.context = spec.vocab_size, spec.max_positions
        self.dtype, self.weight_bytes = weights.dtype, weights.size
        self.cache_dtype = torch.float32 if config.dtype == "float32" else self.backend.half_cache_dtype(self.dtype)
        self.block_size = config.block_size
        self._block_shape = config.block_size, spec.num_kv_heads, spec.head_dim
        self.block_bytes = spec.num_layers * 2 * torch.Size(self._block_shape).numel() * self.cache_dtype.itemsize

    def allocate(self, num_blocks: int) -> None:
        """One block more is kept for padding and dummy requests. Graphs of an earlier cache go with it."""
        new_cache = functools.partial(self.backend.new_cache, num_blocks + 1, *self._block_shape, self.cache_dtype)
        self.kv_cache, self.spare_block = [new_cache() for _ in self._decoder.layers], num_blocks
        self._model = self.backend.compile(functools.partial(self._decoder.forward, kv_cache=self.kv_cache))
        self._graphs = Graphs(self._model, self.spare_block)

    def record_graphs(self, context: int, most_tokens: dict[AttentionState, int]) -> None:
        if recorder := gpu.graph_recorder(self.placement.device):
            self._graphs.record(recorder, self.placement.device, self.block_size, context, most_tokens)

    def build_batch(
        self, plan: Plan[Sequence], extras: abc.Sequence[Words] = (), unseen: Tensor | None = None
    ) -> Batch:
        return build_batch(plan, self.block_size, self.placement.device, extras, unseen, self._graphs.padding(plan))

    def forward(self, batch: Batch) -> Tensor:
        """Logits `[output rows, vocabulary]`, valid until the next call."""
        if (logits := self._graphs.replay(batch)) is not None:
            return logits
        if self.placement.cpu_kernels is not None or self.placement.device.type != "cpu":
            return self._model(batch)
        # torch's thread count belongs to the whole process, so ours holds only for the step.
        theirs = torch.get_num_threads()
        torch.set_num_threads(self.placement.num_threads)
        try:
            return self._model(batch)
        finally:
            torch.set_num_threads(theirs)
