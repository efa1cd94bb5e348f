"""The worker: a model on its device, with its cache, that runs the steps of a plan."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Generic, NamedTuple, TypeVar

import numpy
import torch
from torch import Tensor

from microengine_kernels import cuda

from ..batch import AttentionState, Batch
from ..lora.lora import Lora
from ..models.decoder import Decoder
from ..models.model import Forward, Model
from ..sampling.sampler import PendingSamples, Sampler
from ..scheduler.plan import Plan
from ..scheduler.sequence import Sequence
from . import pending
from .batch_builder import BatchBuilder
from .devices import Placement
from .graphs import GraphLimits, Graphs
from .kv_cache import KVCache
from .lora_pass import LoraPass
from .sequence import SampledSequence, logit_rows

S = TypeVar("S", bound=SampledSequence)


class LaunchedStep(NamedTuple, Generic[S]):
    """A step that the device may still be working on."""

    plan: Plan[S]
    state: AttentionState
    samples: PendingSamples


def _do_nothing(_: object) -> None:
    pass


class Worker:
    """Builds a plan's batch, runs the model on it, and samples."""

    def __init__(
        self,
        model: Model,
        cache: KVCache,
        sampler: Sampler,
        placement: Placement,
        graph_limits: GraphLimits | None = None,
        announce: Callable[[Batch], None] = _do_nothing,
    ) -> None:
        """`announce` tells the other ranks of a split model to run a batch too."""
        self.model = model
        self.cache = cache
        self.sampler = sampler
        self.placement = placement
        self._announce = announce
        self._forward = model.bind(cache.memory)
        self._builder = BatchBuilder(cache, model, placement.device)
        self._torch_threads = _torch_threads(model, placement)
        self._lora_pass: LoraPass | None = None  # until an adapter is added

        self._record_graphs: Callable[[Forward], Graphs] | None = None
        if graph_limits and model.path == "native":
            record = cuda.graph_recorder(placement.device)
            if record:
                self._record_graphs = functools.partial(
                    Graphs, builder=self._builder, limits=graph_limits, record=record
                )
        self._graphs = self._record_graphs(self._forward) if self._record_graphs else None

    def add_lora(self, slot: int, lora: Lora) -> None:
        """Gives an adapter to the sequences with this `lora_slot`. No step may be in flight.

        Every rank calls it at the same point between steps, since it may record graphs.
        """
        if self._lora_pass is None:
            assert isinstance(self.model, Decoder)  # no adapter can be read for another model
            self._lora_pass = LoraPass(self.model, self.cache.memory, self._record_graphs)
        self._lora_pass.add(slot, lora)

    def remove_lora(self, slot: int) -> None:
        """Frees a slot that no sequence uses. No step may be in flight."""
        if self._lora_pass:
            self._lora_pass.remove(slot)

    def drop_graphs(self) -> None:
        """Frees the graphs, before the memory that they point to moves."""
        self._graphs = None
        if self._lora_pass:
            self._lora_pass.graphs = None

    def record_graphs(self) -> None:
        if self._record_graphs:
            self._graphs = self._record_graphs(self._forward)
            if self._lora_pass:
                self._lora_pass.graphs = self._record_graphs(self._lora_pass.forward)

    def launch(
        self,
        plan: Plan[S],
        previous: LaunchedStep[S] | None = None,
        begin_phase: Callable[[str], None] = _do_nothing,
        with_logprobs: bool = True,
    ) -> LaunchedStep[S]:
        """Starts a step. `previous` is the step before it, if that has not been committed yet."""
        begin_phase("batch")
        draws, scores = logit_rows(plan)
        work = self.sampler.prepare(draws, scores, with_logprobs)
        from_previous = None
        if previous is None or previous.samples.tokens is None:
            batch = self.build_batch(plan, work.uploads)
        else:
            batch = self.build_batch(plan, work.uploads | pending.draft_arrays(previous.plan))
            batch, from_previous = pending.resolve(
                batch, previous.samples.tokens, self.cache.block_size
            )

        begin_phase("model")
        self._announce(batch)
        logits = self.forward(batch)

        begin_phase("sample")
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
        padding = self._graphs.padding(plan, state) if self._graphs else None
        return self._builder.build(plan, state, padding, extras)

    def forward(self, batch: Batch) -> Tensor:
        """Returns the logits, `[output rows, vocabulary]`. They are valid until the next call."""
        copies = batch.host.state_copies
        self._copy_states(copies.before)
        logits = self._logits(batch)
        self._copy_states(copies.after)
        return logits[: batch.host.num_outputs]  # a batch may be padded even if it has no graph

    def _copy_states(self, pairs: tuple[tuple[int, int], ...]) -> None:
        if pairs:
            with _using_threads(self._torch_threads or 1):  # more would spin against the kernels'
                self.cache.copy_states(pairs)

    def _logits(self, batch: Batch) -> Tensor:
        forward = self._forward
        graphs = self._graphs
        if self._lora_pass and self._lora_pass.is_needed_for(batch):
            forward = self._lora_pass.forward
            graphs = self._lora_pass.graphs

        if graphs:
            logits = graphs.replay(batch)
            if logits is not None:
                return logits
        if self._torch_threads is None:
            return forward(batch)
        with _using_threads(self._torch_threads):
            return forward(batch)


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
def _using_threads(count: int) -> Iterator[None]:
    """Sets torch's thread count for a while only, since it belongs to the whole process."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
