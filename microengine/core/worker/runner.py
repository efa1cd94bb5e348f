"""The model runner: a model on its device, with its cache, that runs the steps of a plan."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from microengine_kernels import CpuKernels
from microengine_kernels.transfer import Download, upload

from ...models.model import Forward, Model
from ..batch import AttentionState, Batch
from ..request import Request
from ..sampling.params import SamplingParams
from ..sampling.rows import SampledRow
from ..sampling.sampler import PendingSamples, Sampler, SamplingWork, ScoredRow
from ..sampling.state import SamplingState
from ..scheduler.plan import Plan
from ..scheduler.sequence import Sequence
from . import pending
from .batch_builder import BatchBuilder
from .kv_cache import KVCache, bytes_per_sequence
from .ranks import Ranks
from .replay import Graphs, RecordGraphs

_ENDED = SamplingState(SamplingParams(temperature=0), ())  # for rows that no one will read


class Placement(NamedTuple):
    """Where an engine's work runs."""

    device: torch.device  # the model's
    offload: bool  # whether the sampler runs on the host, apart from the model
    num_threads: int
    cpu_kernels: CpuKernels | None  # None stands for the torch references
    triton: bool = True  # whether a GPU may take the Triton kernels


class LaunchedStep(NamedTuple):
    """A step that the device may still be working on."""

    plan: Plan[Request]
    state: AttentionState
    samples: PendingSamples | None
    # If there are no samples yet, this starts them, once the step before has been committed.
    sample_later: Callable[[Plan[Request]], PendingSamples] | None = None
    token_ids: Download | None = None  # of its batch, if the device made its drafts


class ForwardPass:
    """A compiled forward pass, and its CUDA graphs if it has any."""

    def __init__(self, forward: Forward) -> None:
        self.forward = forward
        self.graphs: Graphs | None = None

    def serves(self, batch: Batch) -> bool:
        return True


class ModelRunner:
    """Builds a plan's batch, runs the model on it, and samples."""

    def __init__(
        self,
        model: Model,
        cache: KVCache,
        sampler: Sampler,
        placement: Placement,
        record_graphs: RecordGraphs | None = None,
        ranks: Ranks | None = None,
        index: int = 0,
    ) -> None:
        """`index` tells the other ranks of a split model which of their runners this is."""
        self.model = model
        self.cache = cache
        self.sampler = sampler
        self.placement = placement
        self.ranks = ranks or Ranks()
        self.is_asynchronous = placement.device.type != "cpu"
        self.can_rewind = not bytes_per_sequence(model)
        # A batch takes the last pass that serves it. LoRA adds one.
        self.passes = [ForwardPass(model.bind(cache.memory))]
        self.index = index
        self._builder = BatchBuilder(cache, model, placement.device)
        self._torch_threads = _torch_threads(model, placement)
        self._record_graphs = record_graphs
        self.pending = pending.PendingTokens()  # those of the latest step
        self.record_graphs(self.passes[0])

    def record_graphs(self, forward_pass: ForwardPass) -> None:
        if self._record_graphs:
            forward_pass.graphs = self._record_graphs(forward_pass.forward, self._builder)
            self.ranks.note_graphs(forward_pass)

    def stop_using_graphs(self) -> None:
        self._record_graphs = self.passes[0].graphs = None

    def launch(
        self, plan: Plan[Request], on_phase: Callable[[str], None] = lambda _: None
    ) -> LaunchedStep:
        """Starts a step. Its forward pass never waits for the host to see the step before."""
        on_phase("batch")
        work = token_ids = previous = None
        uploads: Mapping[str, numpy.ndarray] = {}
        if self.sampler.offloaded:
            uploads = self.pending.uploads()
        elif not any(pending.delays_sampling(s) for s in plan if s.sequence.sampling.has_extras):
            work = self.sampler.prepare(*logit_rows(plan))
            uploads = work.uploads
        batch = self.build_batch(plan, uploads)
        if batch.host.token_ids.min() < 0:
            batch, previous = self.pending.resolve(batch, self.cache.block_size)
            token_ids = pending.download_drafts(plan, batch)

        on_phase("model")
        self.ranks.announce(self.index, batch)
        logits = self.forward(batch)

        on_phase("sample")
        row = -1
        for span in plan:
            if span.end >= span.length:
                row += 1 + len(span.drafts)
                span.sequence.pending_row = row
        if work:
            samples = self._sample(batch, logits, work, batch.extras, previous)
            return LaunchedStep(plan, batch.attention.state, samples, None, token_ids)
        fetched = None
        if self.sampler.offloaded and row >= 0:
            fetched = Download({"logits": logits[: row + 1]})
        later = functools.partial(self._sample_later, batch, logits, fetched)
        return LaunchedStep(plan, batch.attention.state, None, later, token_ids)

    def build_batch(
        self, plan: Plan[Sequence], extras: Mapping[str, numpy.ndarray] | None = None
    ) -> Batch:
        state = AttentionState.of(plan)
        graphs = self.passes[0].graphs
        padding = graphs.padding(plan, state) if graphs else None
        return self._builder.build(plan, state, padding, extras)

    def forward(self, batch: Batch) -> Tensor:
        """Returns the logits, `[output rows, vocabulary]`. They are valid until the next call."""
        copies = batch.host.state_copies
        self._copy_states(copies.before)
        logits = self._logits(batch)
        self._copy_states(copies.after)
        return logits[: batch.host.num_outputs]  # a batch may be padded even if it has no graph

    @property
    def failure(self) -> str | None:
        return self.ranks.failure

    def recover(self, error: BaseException) -> str:
        self.sampler.packer.resend_all()
        return self.ranks.step_failed(error)

    def release(self, request: Request) -> None:
        request.sampling.close()
        if self.passes:  # which a closed runner has none of
            self.sampler.packer.release(request.sampling)

    def close(self) -> None:
        """Frees the model and its cache, and ends the other ranks."""
        self.passes = []
        del self.model, self.cache, self.sampler, self.placement, self._builder, self.pending
        self.ranks.close()

    def _sample(
        self, batch: Batch, logits: Tensor, work: SamplingWork, *more: Any
    ) -> PendingSamples:
        samples = self.sampler.sample(logits, work, *more)
        self.pending = pending.PendingTokens((batch, samples.tokens))
        return samples

    def _sample_later(
        self, batch: Batch, logits: Tensor, fetched: Download | None, plan: Plan[Request]
    ) -> PendingSamples:
        work = self.sampler.prepare(*logit_rows(plan, has_pending=False))
        uploaded = upload(work.uploads, logits.device) if work.uploads else {}
        return self._sample(batch, logits, work, uploaded, None, fetched)

    def _copy_states(self, pairs: tuple[tuple[int, int], ...]) -> None:
        if pairs:
            with using_threads(self._torch_threads or 1):  # more would spin against the kernels'
                self.cache.copy_states(pairs)

    def _logits(self, batch: Batch) -> Tensor:
        chosen = next(each for each in reversed(self.passes) if each.serves(batch))
        if chosen.graphs:
            logits = chosen.graphs.replay(batch)
            if logits is not None:
                return logits
        if self._torch_threads is None:
            return chosen.forward(batch)
        with using_threads(self._torch_threads):
            return chosen.forward(batch)


def logit_rows(
    plan: Plan[Request], has_pending: bool = True
) -> tuple[list[SampledRow], list[ScoredRow]]:
    """Says what the sampler does with each row of a plan's logits, in the order of the rows."""
    sampled: list[SampledRow] = []
    scored: list[ScoredRow] = []
    for span in plan:
        sequence = span.sequence
        if span.end >= span.length:
            state = _ENDED if sequence.finished else sequence.sampling
            ahead = span.tokens_ahead if has_pending else span.drafts
            if span.drafts:  # each row follows the tokens up to its own position
                first = len(ahead) + 1 - len(span.sampled_positions)
                sampled += [(state, ahead[:count]) for count in range(first, len(ahead))]
            sampled.append((state, ahead))
        if span.scored:
            scored += [(sequence.sampling, sequence.token_ids[at + 1]) for at in span.scored]
    return sampled, scored


def _torch_threads(model: Model, placement: Placement) -> int | None:
    """Returns how many CPU threads torch may use for the model, or None if it needs none."""
    if placement.device.type != "cpu":
        return None
    if placement.cpu_kernels is None:
        return placement.num_threads
    if model.path == "native" and model.collectives.shard.size == 1:
        return None
    return 1  # C++ does the heavy work, so more of torch's threads would only spin against ours


@contextlib.contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Sets torch's thread count for a while only, since it belongs to the whole process."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
