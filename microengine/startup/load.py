"""Starts a rank: loads the models, sizes their KV cache, and makes a runner for each."""

import functools
import logging
from typing import TYPE_CHECKING, NamedTuple

import torch

from microengine_kernels import cuda
from microengine_kernels.settings import MAX_STATE_DRAFTS
from microengine_kernels.transfer import HOST

from ..chat.encoder import ChatEncoder, read_template
from ..config import EngineConfig
from ..core.sampling.sampler import Sampler
from ..core.worker.kv_cache import KVCache, bytes_per_sequence
from ..core.worker.ranks import Ranks
from ..core.worker.replay import RecordGraphs
from ..core.worker.runner import ModelRunner, using_threads
from ..cuda_graphs.graphs import GraphLimits, record_graphs
from ..diagnostics import self_check, trial
from ..errors import InvalidInputError, ModelLoadError, one_line
from ..models.build import build_models
from ..models.checkpoint import Checkpoint, open_checkpoint
from ..models.collectives import Collectives
from ..models.model import Model
from ..text.tokenizer import Tokenizer
from ..weights.precision import Precision
from . import memory, profile_run
from .devices import choose_backend, place, suit_precision
from .imports import paused_collector
from .limits import Limits, summary
from .pools import Pools, PoolSizes

if TYPE_CHECKING:
    from ..media.encoder import MediaEncoder

_log = logging.getLogger(__name__)

_TOKEN_BUDGET = 512
_CUDA_TOKEN_BUDGET = 4096
# How far an untested family's logits may be from those of its plain forward pass.
_FLOAT32_TOLERANCE = 5e-3
_ROUNDED_TOLERANCE = 0.1


class LoadedModel(NamedTuple):
    """All that start-up makes. Only the first rank has a draft model and a media encoder."""

    ranks: Ranks
    limits: Limits
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    chat: ChatEncoder
    media: "MediaEncoder | None"
    runner: ModelRunner
    draft_runner: ModelRunner | None  # for a draft model or an MTP head
    draft_checkpoint: Checkpoint  # the model's own, unless there is a draft model


class _RunnerSetup(NamedTuple):
    """What a set of runners is made from, apart from the size of their cache."""

    models: list[Model]  # the model, followed by any MTP head or draft model
    max_num_seqs: int
    num_snapshots: int
    pools: Pools
    verifies_drafts: bool


def start(config: EngineConfig, ranks: Ranks) -> LoadedModel:
    """Starts this rank. Every rank of a split model calls it at the same time."""
    with paused_collector():  # transformers imports a family's modules when they are first used
        startup = _Startup(config, ranks)
    try:
        return startup.run()
    except torch.OutOfMemoryError as error:
        raise InvalidInputError(
            f"{startup.device} ran out of memory at start-up: {memory.LOWER_THE_LIMITS}, "
            "or lower gpu_memory_utilization if the card is shared"
        ) from error


class _Startup:
    """Checks what is cheap to check when it is made, and does the slow work in `run`."""

    def __init__(self, config: EngineConfig, ranks: Ranks) -> None:
        self.config = config
        self.ranks = ranks
        self.is_first_rank = ranks.collectives.shard.rank == 0
        self.chat_template = config.chat_template and read_template(config.chat_template)
        self.placement = place(config)
        self.device = self.placement.device
        _log.info("reading the files of %s", config.model)
        check = functools.partial(memory.check_download, config, self.device)
        self.checkpoint = open_checkpoint(
            config.model, config.revision, config.max_model_len, check
        )
        self.context = self._context()
        self.tokenizer = Tokenizer(self.checkpoint.load_tokenizer(), self.context)
        self.num_tokens = min(self.tokenizer.num_tokens, self.checkpoint.vocab_size)
        self.draft_checkpoint = self._open_draft()
        self.memory_at_start = memory.memory_at_start(config, self.device)
        default_budget = _CUDA_TOKEN_BUDGET if self.device.type == "cuda" else _TOKEN_BUDGET
        self.budget = config.max_num_batched_tokens or default_budget
        # The ranks that share this device's memory.
        self.num_sharing = ranks.collectives.local_size if self.device.type == "cpu" else 1
        self.uses_triton = self.placement.triton and cuda.runs_triton(self.device)
        self.sampler_failed = False  # whether its kernels have failed their check
        self.sampler = self._new_sampler(self.placement.triton)

    def run(self) -> LoadedModel:
        models = self._build(self.checkpoint, self.ranks.collectives)
        if self.draft_checkpoint:
            models += self._build(self.draft_checkpoint, Collectives())
        media = self._media_encoder(models[0]) if self.is_first_rank else None
        processor_template = media.chat_template if media else None
        chat = ChatEncoder(self.tokenizer, self.chat_template or processor_template)
        encoder_bytes = self._measure_media(media, chat)
        if self.uses_triton:
            self._check_sampler(models[0].precision.dtype)
        exact = models[0].path == "native" and models[0].backend.exact and not self.sampler_failed
        speculation = self._speculation(exact)

        max_num_seqs = self._count_state_slots(models)
        pools = Pools(self.config, models, self.context, self.budget, self.num_sharing)
        setup = _RunnerSetup(
            models=models,
            max_num_seqs=max_num_seqs,
            num_snapshots=self._count_snapshots(models[0], max_num_seqs),
            pools=pools,
            verifies_drafts=speculation != "off",
        )
        _log.info("allocating the KV cache")
        sizes = self._size_pools(setup, encoder_bytes)
        runner, *draft_runners = self._make_runners(setup, sizes)
        self._check_graphs([runner, *draft_runners])

        can_resume = bool(setup.num_snapshots) or not bytes_per_sequence(runner.model)
        limits = Limits(
            max_model_len=self._max_model_len(pools.longest_sequence(sizes)),
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=self.budget,
            num_kv_blocks=sizes.num_blocks,
            window_blocks=pools.window_blocks(sizes),
            num_snapshots=setup.num_snapshots,
            prefix_caching=self.config.enable_prefix_caching and can_resume,
            speculation=speculation,
            exact=exact,
            on_reference=[*models[0].backend.on_reference, *["sampler"] * self.sampler_failed],
        )
        cache_bytes = pools.bytes_of(sizes)
        lines = summary(self.config, self.checkpoint, limits, runner, cache_bytes)
        _log.info("%s\nchat: %s", lines, chat.describe())
        return LoadedModel(
            ranks=self.ranks,
            limits=limits,
            checkpoint=self.checkpoint,
            tokenizer=self.tokenizer,
            chat=chat,
            media=media,
            runner=runner,
            draft_runner=next(iter(draft_runners), None),
            draft_checkpoint=self.draft_checkpoint or self.checkpoint,
        )

    def _context(self) -> int:
        most = self.checkpoint.max_positions
        context = self.config.max_model_len or most
        if context > most:
            message = f"max_model_len={context} is beyond the model's context of {most}"
            raise InvalidInputError(message, "max_model_len")
        return context

    def _open_draft(self) -> Checkpoint | None:
        name = self.config.draft_model
        if name is None or not self.is_first_rank:
            return None
        draft = open_checkpoint(name, None, self.context)
        vocabulary = Tokenizer(draft.load_tokenizer()).backend.get_vocab()
        if draft.lora_folder:
            problem = "is a LoRA adapter, which a draft model cannot apply: give its base"
        elif vocabulary != self.tokenizer.backend.get_vocab():
            problem = "has another tokenizer than the model"
        elif draft.vocab_size < self.num_tokens:
            problem = f"scores {draft.vocab_size} of the tokenizer's {self.num_tokens} ids"
        else:
            return draft
        raise ModelLoadError(f"draft_model={name!r} {problem}", "draft_model")

    def _speculation(self, exact: bool) -> str:
        if self.config.speculation != "auto":
            return self.config.speculation
        if self.config.draft_model:
            return "draft"
        # Drafts follow the clock. Where rounding depends on the batch, they would let the clock
        # change a lone request's output.
        return "ngram" if exact or self.config.num_speculative_tokens else "off"

    def _build(self, checkpoint: Checkpoint, collectives: Collectives) -> list[Model]:
        """Returns a checkpoint's model, followed by its MTP head if that is wanted."""
        source = checkpoint.files.open_weights()
        if source.quantization and self.config.quantization:
            raise InvalidInputError(
                f"quantization={self.config.quantization!r} would round {checkpoint.name} a second "
                f"time: it is stored as {source.quantization}",
                "quantization",
            )
        precision = suit_precision(Precision.of(self.config, source), self.config, self.device)
        at_peak = precision if checkpoint.spec else precision.unquantized()
        weight_bytes = source.bytes_in_memory(at_peak) // collectives.shard.size
        memory.check_weights_fit(weight_bytes, self.device)
        _log.info("loading %s of weights", memory.format_bytes(weight_bytes))

        def build(precision: Precision) -> list[Model]:
            backend = choose_backend(self.placement, self.config.exact)
            with_mtp = self.config.speculation == "mtp"
            # Our threads convert a GGUF file, and torch's would only spin against them.
            is_native = (
                source.mixes_types and self.device.type == "cpu" and not precision.quantization
            )
            with using_threads(1 if is_native else torch.get_num_threads()):
                return build_models(checkpoint, source, precision, backend, collectives, with_mtp)

        models = build(precision)
        if self.uses_triton:
            _log.info("checking the kernels, which takes longest at a first start")
            self._check_kernels(models[0], checkpoint)
        fault = self._logit_fault(models[0], checkpoint)
        rounds_inputs = precision.quantization == "int4" and precision.allows_bytes
        if fault and rounds_inputs and self.device.type == "cpu":
            # A CPU rounds int4's inputs to bytes for speed, which the plain pass does not do.
            models.clear()  # two copies may not fit
            models = build(precision.with_fine_inputs())
            fault = self._logit_fault(models[0], checkpoint)
        if fault:
            raise checkpoint.unsupported(fault)
        return models

    def _new_sampler(self, triton: bool, reference: bool = False) -> Sampler:
        placement = self.placement
        where = (placement.cpu_kernels, self.device, placement.offload)
        return Sampler(
            self.num_tokens,
            *((None, HOST, False) if reference else where),
            processed_logprobs=self.config.logprobs_mode == "processed_logprobs",
            triton=triton,
        )

    def _trial(self, checkpoint: Checkpoint) -> trial.Setting:
        batch_size = min(self.config.max_num_seqs, trial.FULL_BATCH)
        length = min(trial.LENGTH, max(checkpoint.max_positions, trial.SHORT_LENGTH))
        return trial.Setting(self.placement, self.config.block_size, batch_size, length)

    def _check_kernels(self, model: Model, checkpoint: Checkpoint) -> None:
        from ..diagnostics.kernel_check import check_kernels

        shape = checkpoint.text_config.to_dict() | {"_name_or_path": ""}
        check_kernels(model, self._trial(checkpoint), shape)

    def _check_sampler(self, dtype: torch.dtype) -> None:
        ours = functools.partial(self._new_sampler, triton=True)
        reference = self._new_sampler(triton=False, reference=True)
        if fault := self_check.sampler_fault(ours, reference, self.num_tokens, self.device, dtype):
            _log.warning("the sampler runs on its reference on %s: %s", self.device, fault)
            self.sampler_failed = True
            self.sampler = self._new_sampler(triton=False)

    def _check_graphs(self, runners: list[ModelRunner]) -> None:
        if runners[0].passes[0].graphs is None:
            return
        fault = self_check.graph_fault(runners[0])
        if not self.ranks.collectives.minimum(fault is None):
            _log.warning("CUDA graphs are off: %s", fault or "they failed on another rank")
            for runner in runners:
                runner.stop_using_graphs()

    def _logit_fault(self, model: Model, checkpoint: Checkpoint) -> str | None:
        """Says how an untested family's logits differ from its plain forward pass, if they do."""
        if model.expectation is None:
            return None
        try:
            error = profile_run.logit_error(model, model.expectation, self._trial(checkpoint))
        except Exception as failure:  # the model's own code may raise anything
            raise checkpoint.unsupported(one_line(failure)) from failure
        tolerance = _ROUNDED_TOLERANCE
        if model.precision.dtype == torch.float32 and not model.precision.quantization:
            tolerance = _FLOAT32_TOLERANCE
        if error <= tolerance:  # NaN is not
            return None
        return f"its logits are {error:.0%} off its plain forward pass"

    def _media_encoder(self, model: Model) -> "MediaEncoder | None":
        config = self.config
        name = self.checkpoint.name
        sources = config.allowed_media_domains or config.allowed_local_media_path
        has_options = sources or config.limit_mm_per_prompt
        if not self.checkpoint.media_kinds or model.path != "native":
            if has_options:
                cause = self.checkpoint.media_kinds and f", since {self.checkpoint.why_not_native}"
                message = f"the media options have no effect: {name} takes only text{cause or ''}"
                raise InvalidInputError(message)
            return None
        try:
            return self._load_media_encoder(model)
        except ModelLoadError as error:
            if has_options or not self.checkpoint.family.serves_text_alone:
                raise
            _log.warning("%s will take only text: %s", name, error)
            return None

    def _load_media_encoder(self, model: Model) -> "MediaEncoder":
        try:
            from ..media.encoder import MediaEncoder
        except ImportError as error:
            message = f"{self.checkpoint.name} needs {error.name}: pip install 'microengine[media]'"
            raise ModelLoadError(message, "model") from error
        return MediaEncoder(self.config, self.checkpoint, model.precision.dtype, self.device)

    def _count_state_slots(self, models: list[Model]) -> int:
        target, *drafters = models
        if any(map(bytes_per_sequence, drafters)):
            raise ModelLoadError(
                f"draft_model={self.config.draft_model!r} has recurrent state, so it cannot draft",
                "draft_model",
            )
        sequence_bytes = self.num_sharing * bytes_per_sequence(target)
        if sequence_bytes and (self.config.num_speculative_tokens or 0) > MAX_STATE_DRAFTS:
            message = f"num_speculative_tokens is at most {MAX_STATE_DRAFTS} for this model"
            raise InvalidInputError(message, "speculation")
        count = memory.count_state_slots(self.config, self.device, sequence_bytes)
        return self.ranks.collectives.minimum(count)

    def _count_snapshots(self, model: Model, max_num_seqs: int) -> int:
        sequence_bytes = self.num_sharing * bytes_per_sequence(model)
        if not (sequence_bytes and self.config.enable_prefix_caching):
            return 0
        count = memory.count_snapshots(self.device, sequence_bytes, max_num_seqs)
        count = self.ranks.collectives.minimum(count)
        if count == 0:
            _log.warning("prefix caching is off: no copy of the recurrent state fits in memory")
        return count

    def _measure_media(self, media: "MediaEncoder | None", chat: ChatEncoder) -> int:
        """Returns the encoders' peak memory. They run beside a step, so it adds to the step's."""
        if media is None:
            return 0
        at_full_size = self.device.type != "cpu"
        trial = functools.partial(profile_run.run_dummy_media, media, chat, at_full_size)
        return memory.peak_of(trial, self.device)

    def _size_pools(self, setup: _RunnerSetup, kept_back: int) -> PoolSizes:
        """Returns how many blocks fit beside everything else at its largest, on every rank."""
        profile_runners = []  # kept until the free memory has been read, with their graphs
        if self.device.type != "cpu":
            profile_runners = self._make_runners(setup, sizes=None)
        for runner in profile_runners:
            profile_run.run_largest_step(runner, setup.max_num_seqs, self.budget, self.context)
        sizes = memory.size_pools(
            self.config, self.device, setup.pools, self.memory_at_start, kept_back
        )
        return PoolSizes(*map(self.ranks.collectives.minimum, sizes))

    def _make_runners(self, setup: _RunnerSetup, sizes: PoolSizes | None) -> list[ModelRunner]:
        """With no `sizes`, their cache has only its spare blocks."""
        num_window_blocks = 0 if setup.pools.window else None
        if sizes and (windows := setup.pools.window_blocks(sizes)):
            num_window_blocks = windows.total
        cache = KVCache(
            setup.models,
            num_blocks=sizes.num_blocks if sizes else 0,
            block_size=self.config.block_size,
            num_state_slots=setup.max_num_seqs + setup.num_snapshots,
            num_window_blocks=num_window_blocks,
        )
        runners = []
        for index, model in enumerate(setup.models):
            recorder = self._graph_recorder(model, setup.verifies_drafts and index == 0)
            # A draft model is never split, so the other ranks need not hear of its steps.
            ranks = self.ranks if model.collectives.shard.size > 1 else None
            runners.append(
                ModelRunner(model, cache, self.sampler, self.placement, recorder, ranks, index)
            )
        return runners

    def _graph_recorder(self, model: Model, verifies_drafts: bool) -> RecordGraphs | None:
        # A reference may read the host's copy of a batch, which a replay would not.
        has_references = model.backend.name == "reference" or model.backend.on_reference
        needs_host = has_references or model.has_mapped_tables
        if self.config.enforce_eager or model.path != "native" or needs_host:
            return None
        limits = GraphLimits(
            context=self.context,
            max_num_seqs=self.config.max_num_seqs,
            budget=self.budget,
            weight_bytes=model.weight_bytes,
            verifies_drafts=verifies_drafts,
        )
        return functools.partial(record_graphs, limits=limits, device=self.device)

    def _max_model_len(self, pool_tokens: int) -> int:
        if pool_tokens >= self.context:
            return self.context
        _log.warning(
            "max_model_len is cut from %d to the %d tokens that the KV pool holds",
            self.context,
            pool_tokens,
        )
        return pool_tokens
