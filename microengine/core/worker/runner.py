"""The model runner: a model on its device, with its cache, that runs the steps of a plan."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from microengine_kernels import CpuKernels

from ...models.model import Forward, Model
from ..batch import AttentionState, Batch
from ..request import Request
from ..sampling.rows import SampledRow
from ..sampling.sampler import PendingSamples, Sampler, ScoredRow
from ..scheduler.plan import Plan
from ..scheduler.sequence import Sequence
from . import pending
from .batch_builder import BatchBuilder
from .graphs import Graphs
from .kv_cache import KVCache, bytes_per_sequence
from .ranks import Ranks

RecordGraphs = Callable[[Forward, BatchBuilder], Graphs]


class Placement(NamedTuple):
    """Where an engine's work runs."""

    device: torch.device  # the model's
    offload: bool  # whether the sampler runs on the host, apart from the model
    num_threads: int
    cpu_kernels: CpuKernels | None  # None stands for the torch references


class LaunchedStep(NamedTuple):
    """A step that the device may still be working on."""

    plan: Plan[Request]
    state: AttentionState
    samples: PendingSamples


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
        self.is_asynchronous = sampler.device.type != "cpu"
        self.can_rewind = not bytes_per_sequence(model)
        # A batch takes the last pass that serves it. LoRA adds one.
        self.passes = [ForwardPass(model.bind(cache.memory))]
        self._index = index
        self._builder = BatchBuilder(cache, model, placement.device)
        self._torch_threads = _torch_threads(model, placement)
        self._record_graphs = record_graphs
        self.record_graphs(self.passes[0])

    def record_graphs(self, forward_pass: ForwardPass) -> None:
        if self._record_graphs:
            forward_pass.graphs = self._record_graphs(forward_pass.forward, self._builder)

    def launch(
        self,
        plan: Plan[Request],
        previous: LaunchedStep | None = None,
        on_phase: Callable[[str], None] = lambda _: None,
        with_logprobs: bool = True,
    ) -> LaunchedStep:
        """Starts a step. `previous` is the step before it, if that has not been committed yet."""
        on_phase("batch")
        work = self.sampler.prepare(*_logit_rows(plan), with_logprobs)
        from_previous = None
        if previous is None or previous.samples.tokens is None:
            batch = self.build_batch(plan, work.uploads)
        else:
            batch = self.build_batch(plan, work.uploads | pending.draft_arrays(previous.plan))
            batch, from_previous = pending.resolve(
                batch, previous.samples.tokens, self.cache.block_size
            )

        on_phase("model")
        self.ranks.announce(self._index, batch)
        logits = self.forward(batch)

        on_phase("sample")
        samples = self.sampler.sample(logits, work, batch.extras, from_previous)
        row = -1
        for span in plan:
            if span.end >= span.length:
                row += 1 + len(span.drafts)
                span.sequence.pending_row = row
        return LaunchedStep(plan, batch.attention.state, samples)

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
        del self.model, self.cache, self.sampler, self.placement, self._builder
        self.ranks.close()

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


def _logit_rows(plan: Plan[Request]) -> tuple[list[SampledRow], list[ScoredRow]]:
    """Says what the sampler does with each row of a plan's logits, in the order of the rows."""
    sampled: list[SampledRow] = []
    scored: list[ScoredRow] = []
    for span in plan:
        sequence = span.sequence
        if span.drafts:
            # Each row follows the tokens up to its own position.
            ahead = span.tokens_ahead
            for position in span.sampled_positions:
                sampled.append((sequence.sampling, ahead[: position + 1 - len(sequence.token_ids)]))
        elif span.end >= span.length:
            sampled.append((sequence.sampling, span.tokens_ahead))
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
