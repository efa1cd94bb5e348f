"""Loads the models, sizes their KV cache, and says what was chosen."""

import logging
from typing import Any, NamedTuple

import torch

from microengine_kernels import select_backend

from ..config import EngineConfig
from ..engine.inputs import Inputs
from ..errors import InvalidInputError, ModelLoadError, one_line
from ..models.checkpoint import Checkpoint, open_checkpoint
from ..models.load import load_models
from ..models.model import MAX_STATE_DRAFTS
from ..sampling.sampler import Sampler
from ..scheduler.scheduler import MAX_EXTRA_ROWS
from ..text.chat import read_template
from ..text.tokenizer import Tokenizer
from ..weights.safetensors import Weights
from ..weights.shard import Shard
from .attention import AttentionState
from .devices import Placement, place
from .memory import (
    LOWER_THE_LIMITS,
    DeviceMemory,
    check_weights_fit,
    count_kv_blocks,
    device_memory,
    format_bytes,
    free_bytes,
    peak_of,
    release_unused_memory,
)
from .runner import Runner
from .warmup import run_worst_step

_log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    inputs: Inputs
    runner: Runner
    sampler: Sampler
    num_blocks: int
    token_budget: int
    max_num_seqs: int
    caches_prefixes: bool
    speculation: str
    draft_runner: Runner | None


def load(config: EngineConfig, shard: Shard) -> Loaded:
    """Every rank of a split model runs this. Only the first has a draft model and media encoders."""
    chat_template = read_template(config.chat_template) if config.chat_template else None
    checkpoint = open_checkpoint(config.model, config.revision)
    context = config.max_model_len or checkpoint.max_positions
    if context > checkpoint.max_positions:
        raise InvalidInputError(
            f"max_model_len={context} is beyond the model's context of {checkpoint.max_positions}",
            "max_model_len",
        )
    placement = place(config)
    tokenizer = Tokenizer(checkpoint.folder, checkpoint.config)
    num_tokens = min(tokenizer.num_tokens, checkpoint.vocab_size)
    drafts = (
        [_open_draft(config.draft_model, tokenizer, num_tokens)]
        if config.draft_model and not shard.rank
        else []
    )
    at_start, speculation = (
        _memory_at_start(config, placement.device),
        _speculation(config, placement, checkpoint),
    )
    budget = config.max_num_batched_tokens or (4096 if placement.device.type == "cuda" else 512)
    graphed = decodes = {AttentionState.DECODE_ONLY: min(config.max_num_seqs, budget)}
    if speculation != "off":
        graphed = decodes | {
            AttentionState.SPEC_DECODE: min(config.max_num_seqs + MAX_EXTRA_ROWS, budget)
        }
    try:
        runners, pretrained = _runners(config, checkpoint, placement, shard)
        runners += [_runners(config, draft, placement, Shard())[0][0] for draft in drafts]
        sharing = (
            shard.local_size if placement.device.type == "cpu" else 1
        )  # the ranks that draw on this memory
        seats = shard.least(_count_seats(config, runners, placement.device, sharing))
        encoder = None if shard.rank else _media_encoder(config, checkpoint, pretrained, placement)
        inputs = Inputs(checkpoint, tokenizer, chat_template, encoder)
        del pretrained
        # The encoders run beside a step, so their peak adds to the step's.
        encoder_bytes = peak_of(
            lambda: inputs.try_media(at_full_size=placement.device.type != "cpu"), placement.device
        )
        sampler = Sampler(num_tokens, placement.cpu_kernels, placement.device, placement.offload)

        def allocate(num_blocks: int) -> None:
            for runner in runners:
                runner.allocate(num_blocks, seats)
                if not config.enforce_eager:
                    runner.record_graphs(context, graphed if runner is runners[0] else decodes)

        if placement.device.type != "cpu":  # the profile: everything but the pool, at its largest
            allocate(0)
            for runner in runners:
                run_worst_step(runner, sampler, seats, budget, context)
        block_bytes = sharing * sum(runner.block_bytes for runner in runners)
        num_blocks = count_kv_blocks(
            config, placement.device, block_bytes, context, at_start, encoder_bytes
        )
        allocate(num_blocks := shard.least(num_blocks))
    except torch.OutOfMemoryError as error:
        advice = f"{LOWER_THE_LIMITS}, or lower gpu_memory_utilization if the card is shared"
        raise InvalidInputError(
            f"{placement.device} ran out of memory at start-up: {advice}"
        ) from error
    pool_tokens = num_blocks * config.block_size
    if pool_tokens < context:
        _log.warning(
            "max_model_len is cut from %d to the %d tokens that the KV pool holds",
            context,
            pool_tokens,
        )
    inputs.limit_to(min(context, pool_tokens), pool_tokens)
    caching = config.enable_prefix_caching and not runners[0].model.seat_bytes
    if caching != config.enable_prefix_caching:
        _log.warning(
            "prefix caching is off: this model's recurrent state cannot be taken up again from KV blocks"
        )

    loaded = Loaded(
        inputs,
        runners[0],
        sampler,
        num_blocks,
        budget,
        seats,
        caching,
        speculation,
        runners[1] if runners[1:] else None,
    )
    _log.info("%s", _summary(config, placement, loaded, block_bytes))
    return loaded


def _runners(
    config: EngineConfig, checkpoint: Checkpoint, placement: Placement, shard: Shard
) -> tuple[list[Runner], Any]:
    """For the model and any MTP head. Also transformers' model, if its media encoders are wanted."""
    weights = Weights(checkpoint.weight_files, config.dtype)
    backend = select_backend(placement.device, placement.cpu_kernels, config.quantization == "int8")
    if backend.int8 and checkpoint.spec is not None:
        weights.size //= weights.dtype.itemsize
    weights.size //= shard.size
    check_weights_fit(weights.size, placement.device)
    mtp = config.speculation == "mtp"
    *models, pretrained = load_models(
        checkpoint, weights, backend, placement.cpu_kernels, mtp, shard
    )
    sizes = config.block_size, checkpoint.vocab_size, checkpoint.max_positions
    runners = [Runner(model, placement, *sizes) for model in models if model]
    if expected := runners[0].model.expected:
        name, most = (
            f"{checkpoint.name} ({checkpoint.config.model_type})",
            5e-3 if weights.dtype == torch.float32 and not backend.int8 else 0.1,
        )
        try:
            error = runners[0].error_against(*expected)
        except Exception as failure:  # the model's own code may raise anything
            raise ModelLoadError(
                f"{name} is not supported: {one_line(failure)}", "model"
            ) from failure
        if not error <= most:
            raise ModelLoadError(
                f"{name} is not supported: its logits are {error:.0%} off its plain forward pass",
                "model",
            )
    return runners, pretrained


def _count_seats(
    config: EngineConfig, runners: list[Runner], device: torch.device, sharing: int
) -> int:
    """Recurrent state may take a quarter of the free memory."""
    if any(draft.model.seat_bytes for draft in runners[1:]):
        raise ModelLoadError(
            f"draft_model={config.draft_model!r} has recurrent state, so it cannot draft",
            "draft_model",
        )
    if not (size := sharing * runners[0].model.seat_bytes):
        return config.max_num_seqs
    if (config.num_speculative_tokens or 0) > MAX_STATE_DRAFTS:
        raise InvalidInputError(
            f"num_speculative_tokens is at most {MAX_STATE_DRAFTS} for this model", "speculation"
        )
    fitting = max(1, (free_bytes(device) or 1 << 32) // 4 // size)
    if fitting < config.max_num_seqs:
        _log.warning(
            "max_num_seqs is cut to %d, since each needs %s of recurrent state",
            fitting,
            format_bytes(size),
        )
    return min(fitting, config.max_num_seqs)


def _media_encoder(
    config: EngineConfig, checkpoint: Checkpoint, pretrained: Any, placement: Placement
) -> Any:
    if not checkpoint.media_kinds:
        if (
            config.limit_mm_per_prompt
            or config.allowed_media_domains
            or config.allowed_local_media_path
        ):
            raise InvalidInputError(
                f"the media options have no effect: {checkpoint.name} takes only text"
            )
        return None
    try:
        from ..media.encoder import MediaEncoder
    except ImportError as error:
        raise ModelLoadError(
            f"{checkpoint.name} needs {error.name}: pip install 'microengine[media]'", "model"
        ) from error
    return MediaEncoder(config, checkpoint, pretrained, placement.device)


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
        raise ModelLoadError(
            f"draft_model={name!r} has another tokenizer than the model", "draft_model"
        )
    if draft.vocab_size < num_tokens:
        raise ModelLoadError(
            f"draft_model={name!r} scores {draft.vocab_size} of the tokenizer's {num_tokens} ids",
            "draft_model",
        )
    return draft


def _speculation(config: EngineConfig, placement: Placement, checkpoint: Checkpoint) -> str:
    if config.speculation != "auto":
        return config.speculation
    # Where rounding depends on the batch, drafts that follow the clock would let it change a lone request's output.
    exact = (
        placement.device.type == "cpu"
        and placement.cpu_kernels is not None
        and checkpoint.spec is not None
    )
    return (
        "draft"
        if config.draft_model
        else "ngram"
        if exact or config.num_speculative_tokens
        else "off"
    )


def _summary(config: EngineConfig, placement: Placement, loaded: Loaded, block_bytes: int) -> str:
    def name(dtype: torch.dtype) -> str:
        return str(dtype).removeprefix("torch.")

    runner, threads = loaded.runner, placement.num_threads
    adapted = "" if runner.model.path == "native" else " under transformers' modules"
    limits = {
        "max_model_len": loaded.inputs.max_model_len,
        "max_num_seqs": loaded.max_num_seqs,
        "max_num_batched_tokens": loaded.token_budget,
        "max_step_ms": config.max_step_ms and f"{config.max_step_ms:g}",
        "speculation": loaded.speculation,
        "tensor_parallel_size": config.tensor_parallel_size > 1 and config.tensor_parallel_size,
    }
    return (
        f"{config.model}: {config.quantization or name(runner.model.dtype)} on {placement.device}, "
        f"{runner.model.backend.name} kernels{adapted}, "
        f"{threads} thread{'s' * (threads > 1)}{', sampling on the CPU' * placement.offload}\n"
        f"KV cache: {loaded.num_blocks * config.block_size:,} tokens in {name(runner.model.cache_dtype)}, "
        f"up to {format_bytes(loaded.num_blocks * block_bytes)}\n"
        f"limits: {', '.join(f'{key}={value}' for key, value in limits.items() if value)}"
    )
