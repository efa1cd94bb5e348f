"""The model on its device, with its KV cache."""

import functools
import logging
from collections import abc

import torch
from torch import Tensor

from microengine_kernels import select_backend

from ..config import EngineConfig
from ..errors import InvalidInputError
from ..models.checkpoint import Checkpoint
from ..models.decoder import Decoder
from ..models.weights import Weights
from ..scheduler.plan import Plan
from ..scheduler.sequence import Sequence
from ..transfer import Words
from .batch import Batch, build_batch
from .devices import load_cpu_kernels, offloads_sampler, resolve_device
from .host import usable_cores
from .memory import check_weights_fit, count_kv_blocks, format_bytes

_log = logging.getLogger(__name__)


class Runner:
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        spec = checkpoint.spec
        context = config.max_model_len or spec.max_positions
        if context > spec.max_positions:
            raise InvalidInputError(
                f"max_model_len={context} is beyond the model's context of {spec.max_positions}", "max_model_len"
            )
        self.device = resolve_device(config.device)
        self.num_threads = config.num_threads or usable_cores()
        self.cpu_kernels = load_cpu_kernels(config, self.device, self.num_threads)
        self.offload = offloads_sampler(config, self.device)
        backend = select_backend(self.device, self.cpu_kernels)
        weights = Weights(checkpoint.weight_files, config.dtype)
        check_weights_fit(weights.size, self.device)
        decoder = Decoder(spec, weights, backend)

        cache_dtype = torch.float32 if config.dtype == "float32" else backend.half_cache_dtype(weights.dtype)
        self._block_size = config.block_size
        block_shape = config.block_size, spec.num_kv_heads, spec.head_dim
        block_bytes = spec.num_layers * 2 * torch.Size(block_shape).numel() * cache_dtype.itemsize
        self.num_blocks = count_kv_blocks(config, self.device, block_bytes, context)
        self.kv_cache = [backend.new_cache(self.num_blocks, *block_shape, cache_dtype) for _ in decoder.layers]
        self._model = backend.compile(functools.partial(decoder.forward, kv_cache=self.kv_cache))

        pool_tokens = self.num_blocks * config.block_size
        self.max_model_len = min(context, pool_tokens)
        if self.max_model_len < context:
            _log.warning("max_model_len is cut from %d to the %d tokens that the KV pool holds", context, pool_tokens)
        self.summary = (
            f"{config.model}: {_name(weights.dtype)} on {self.device}, {backend.name} kernels, "
            f"{self.num_threads} thread{'s' * (self.num_threads > 1)}{', sampling on the CPU' * self.offload}\n"
            f"KV cache: {pool_tokens:,} tokens in {_name(cache_dtype)}, up to "
            f"{format_bytes(self.num_blocks * block_bytes)}\n"
            f"limits: max_model_len={self.max_model_len}, max_num_seqs={config.max_num_seqs}, "
            f"max_num_batched_tokens={config.max_num_batched_tokens}"
        )

    def build_batch(self, plan: Plan[Sequence], extras: abc.Sequence[Words] = ()) -> Batch:
        return build_batch(plan, self._block_size, self.device, extras)

    def forward(self, batch: Batch) -> Tensor:
        """Logits `[output rows, vocabulary]`, valid until the next call."""
        if self.cpu_kernels is not None or self.device.type != "cpu":
            return self._model(batch)
        # torch's thread count belongs to the whole process, so ours holds only for the step.
        theirs = torch.get_num_threads()
        torch.set_num_threads(self.num_threads)
        try:
            return self._model(batch)
        finally:
            torch.set_num_threads(theirs)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
