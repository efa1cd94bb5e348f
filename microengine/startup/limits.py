"""The limits that start-up settles, and the summary that tells the user of them."""

from typing import NamedTuple

import torch

from ..config import EngineConfig
from ..core.worker.runner import ModelRunner
from ..hybrid_cache.windows import WindowBlocks
from ..models.cache import SequenceState
from ..models.checkpoint import Checkpoint
from ..weights.hub import commit_of
from .memory import format_bytes


class Limits(NamedTuple):
    """The options as they hold for this model on this machine."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    num_kv_blocks: int
    window_blocks: WindowBlocks | None  # if the layers with a window have blocks of their own
    num_snapshots: int  # of recurrent state, for the prefix cache
    prefix_caching: bool
    speculation: str
    exact: bool  # whether scheduling cannot change a reply
    on_reference: list[str]  # the ops whose kernels have failed their check


def summary(
    config: EngineConfig,
    checkpoint: Checkpoint,
    limits: Limits,
    runner: ModelRunner,
    cache_bytes: int,
) -> str:
    """Returns the lines that an engine logs when it has started."""
    model = runner.model
    placement = runner.placement
    weights = config.quantization or model.precision.scheme or _name(model.precision.dtype)
    kernels = f"{model.backend.name} kernels"
    if limits.on_reference:
        kernels += f" but the reference for {' and '.join(limits.on_reference)}"
    if model.path != "native":
        kernels += f" under transformers' modules, since {checkpoint.why_not_native}"
    threads = "1 thread" if placement.num_threads == 1 else f"{placement.num_threads} threads"
    setting = [f"{weights} on {placement.device}", kernels, threads]
    setting.append("exact" if limits.exact else "not exact")
    if placement.offload:
        setting.append("sampling on the CPU")

    paged = [spec for spec in model.cache_specs if not isinstance(spec, SequenceState)]
    cache_dtype = (paged or model.cache_specs)[0].dtype
    cache = f"{limits.num_kv_blocks * config.block_size:,} tokens in {_name(cache_dtype)}"
    if limits.window_blocks:
        window_tokens = limits.window_blocks.for_quotas * config.block_size
        cache += f" ({window_tokens:,} in the layers with a window)"
    cache += f", up to {format_bytes(cache_bytes)}"
    if limits.num_snapshots:
        cache += f", and {limits.num_snapshots} snapshots of recurrent state"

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

    lines = [f"{config.model}: {', '.join(setting)}", f"KV cache: {cache}"]
    lines.append(f"limits: {', '.join(chosen)}")
    if commit := commit_of(checkpoint.folder):
        lines.append(f"commit: {commit}")
    return "\n".join(lines)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
