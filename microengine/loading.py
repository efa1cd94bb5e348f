"""Loads the models, sizes their KV cache, and says what was chosen."""

import logging
from typing import NamedTuple

import torch

from .config import EngineConfig
from .errors import InvalidInputError, ModelLoadError
from .inputs import Inputs
from .models.checkpoint import Checkpoint, open_checkpoint
from .runner.attention import AttentionState
from .runner.devices import Placement, place
from .runner.memory import (
    LOWER_THE_LIMITS,
    DeviceMemory,
    count_kv_blocks,
    device_memory,
    format_bytes,
    release_unused_memory,
)
from .runner.runner import Runner
from .runner.warmup import run_worst_step
from .sampling.sampler import Sampler
from .scheduler.scheduler import MAX_EXTRA_ROWS
from .text.chat import read_template
from .text.tokenizer import Tokenizer

_log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    inputs: Inputs
    runner: Runner
    sampler: Sampler
    num_blocks: int
    token_budget: int
    speculation: str
    draft_runner: Runner | None


def load(config: EngineConfig) -> Loaded:
    chat_template = read_template(config.chat_template) if config.chat_template else None
    checkpoint = open_checkpoint(config.model, config.revision)
    context = config.max_model_len or checkpoint.spec.max_positions
    if context > checkpoint.spec.max_positions:
        raise InvalidInputError(
            f"max_model_len={context} is beyond the model's context of {checkpoint.spec.max_positions}", "max_model_len"
        )
    placement = place(config)
    tokenizer = Tokenizer(checkpoint.folder, checkpoint.config)
    num_tokens = min(tokenizer.num_tokens, checkpoint.spec.vocab_size)
    drafts = [_open_draft(config.draft_model, tokenizer, num_tokens)] if config.draft_model else []
    at_start, speculation = _memory_at_start(config, placement.device), _speculation(config, placement)
    budget = config.max_num_batched_tokens or (4096 if placement.device.type == "cuda" else 512)
    graphed = decodes = {AttentionState.DECODE_ONLY: min(config.max_num_seqs, budget)}
    if speculation != "off":
        graphed = decodes | {AttentionState.SPEC_DECODE: min(config.max_num_seqs + MAX_EXTRA_ROWS, budget)}
    try:
        runners = [Runner(config, each, placement) for each in (checkpoint, *drafts)]
        sampler = Sampler(num_tokens, placement.cpu_kernels, placement.device, placement.offload)

        def allocate(num_blocks: int) -> None:
            for runner in runners:
                runner.allocate(num_blocks)
                if not config.enforce_eager:
                    runner.record_graphs(context, graphed if runner is runners[0] else decodes)

        if placement.device.type != "cpu":  # the profile: everything but the pool, at its largest
            allocate(0)
            for runner in runners:
                run_worst_step(runner, sampler, config.max_num_seqs, budget, context)
        block_bytes = sum(runner.block_bytes for runner in runners)
        num_blocks = count_kv_blocks(config, placement.device, block_bytes, context, at_start)
        allocate(num_blocks)
    except torch.OutOfMemoryError as error:
        advice = f"{LOWER_THE_LIMITS}, or lower gpu_memory_utilization if the card is shared"
        raise InvalidInputError(f"{placement.device} ran out of memory at start-up: {advice}") from error
    pool_tokens = num_blocks * config.block_size
    if pool_tokens < context:
        _log.warning("max_model_len is cut from %d to the %d tokens that the KV pool holds", context, pool_tokens)
    inputs = Inputs(checkpoint, tokenizer, min(context, pool_tokens), pool_tokens, chat_template)

    loaded = Loaded(inputs, runners[0], sampler, num_blocks, budget, speculation, runners[1] if drafts else None)
    _log.info("%s", _summary(config, placement, loaded, block_bytes))
    return loaded


def _memory_at_start(config: EngineConfig, device: torch.device) -> DeviceMemory | None:
    release_unused_memory(device)
    memory = device_memory(device)
    if memory is None and config.gpu_memory_utilization:
        raise InvalidInputError(
            f"gpu_memory_utilization has no effect on {device}: size the pool with num_kv_blocks",
            "gpu_memory_utilization",
        )
    return memory


def _open_draft(name: str, tokenizer: Tokenizer, num_tokens: int) -> Checkpoint:
    draft = open_checkpoint(name, None)
    if Tokenizer(draft.folder, draft.config).backend.get_vocab() != tokenizer.backend.get_vocab():
        raise ModelLoadError(f"draft_model={name!r} has another tokenizer than the model", "draft_model")
    if draft.spec.vocab_size < num_tokens:
        raise ModelLoadError(
            f"draft_model={name!r} scores {draft.spec.vocab_size} of the tokenizer's {num_tokens} ids", "draft_model"
        )
    return draft


def _speculation(config: EngineConfig, placement: Placement) -> str:
    if config.speculation != "auto":
        return config.speculation
    # Where rounding depends on the batch, drafts that follow the clock would let it change a lone request's output.
    exact = placement.device.type == "cpu" and placement.cpu_kernels is not None
    return "draft" if config.draft_model else "ngram" if exact or config.num_speculative_tokens else "off"


def _summary(config: EngineConfig, placement: Placement, loaded: Loaded, block_bytes: int) -> str:
    def name(dtype: torch.dtype) -> str:
        return str(dtype).removeprefix("torch.")

    runner, threads = loaded.runner, placement.num_threads
    limits = {
        "max_model_len": loaded.inputs.max_model_len,
        "max_num_seqs": config.max_num_seqs,
        "max_num_batched_tokens": loaded.token_budget,
        "max_step_ms": config.max_step_ms and f"{config.max_step_ms:g}",
        "speculation": loaded.speculation,
    }
    return (
        f"{config.model}: {name(runner.dtype)} on {placement.device}, {runner.backend.name} kernels, "
        f"{threads} thread{'s' * (threads > 1)}{', sampling on the CPU' * placement.offload}\n"
        f"KV cache: {loaded.num_blocks * config.block_size:,} tokens in {name(runner.cache_dtype)}, "
        f"up to {format_bytes(loaded.num_blocks * block_bytes)}\n"
        f"limits: {', '.join(f'{key}={value}' for key, value in limits.items() if value)}"
    )
