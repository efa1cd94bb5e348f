"""The limits that start-up settles, and the summary that tells the user of them."""

from typing import NamedTuple

import torch

from ..config import EngineConfig
from ..models.cache import PagedKV
from .memory import format_bytes
from .worker import Worker


class Limits(NamedTuple):
    """The options as they hold for this model on this machine."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    num_kv_blocks: int
    prefix_caching: bool
    speculation: str
    exact: bool  # whether scheduling cannot change a reply


def summary(config: EngineConfig, limits: Limits, worker: Worker, block_bytes: int) -> str:
    """Returns the lines that an engine logs when it has started."""
    model = worker.model
    placement = worker.placement
    weights = config.quantization or _name(model.precision.dtype)
    kernels = f"{model.backend.name} kernels"
    if model.path != "native":
        kernels += " under transformers' modules"
    threads = "1 thread" if placement.num_threads == 1 else f"{placement.num_threads} threads"
    setting = [f"{weights} on {placement.device}", kernels, threads]
    setting.append("exact" if limits.exact else "not exact")
    if placement.offload:
        setting.append("sampling on the CPU")

    cache_dtype = next(spec.dtype for spec in model.cache_specs if isinstance(spec, PagedKV))
    cache_tokens = limits.num_kv_blocks * config.block_size
    cache_size = format_bytes(limits.num_kv_blocks * block_bytes)

    chosen = [
        f"max_model_len={limits.max_model_len}",
        f"max_num_seqs={limits.max_num_seqs}",
        f"max_num_batched_tokens={limits.max_num_batched_tokens}",
    ]
    if config.max_step_ms:
        chosen.append(f"max_step_ms={config.max_step_ms:g}")
    chosen.append(f"speculation={limits.speculation}")
    if config.tensor_parallel_size > 1:
        chosen.append(f"tensor_parallel_size={config.tensor_parallel_size}")

    return (
        f"{config.model}: {', '.join(setting)}\n"
        f"KV cache: {cache_tokens:,} tokens in {_name(cache_dtype)}, up to {cache_size}\n"
        f"limits: {', '.join(chosen)}"
    )


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
