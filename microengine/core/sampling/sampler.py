"""Turns a step's logits into tokens, on the model's device or on the host."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy
import torch
from torch import Tensor

from microengine_kernels import CpuKernels
from microengine_kernels import sampling as ops
from microengine_kernels.placeholders import resolve_pending
from microengine_kernels.rows import NUM_SETTINGS, SETTING_COLUMNS, SamplingRows
from microengine_kernels.transfer import HOST, Download, upload

from ...outputs import TokenLogprob
from . import logprobs
from .hooks import run_hooks
from .rows import PackedRows, RowPacker, SampledRow
from .state import SamplingState

# A row of logits inside a prompt. It has its sequence's state, and the prompt's next token.
ScoredRow = tuple[SamplingState, int]


class Sample(msgspec.Struct, frozen=True, gc=False):
    """The result of sampling one row."""

    token: int  # NO_TOKEN when none could be sampled
    logprob: TokenLogprob | None = None


class Previous(NamedTuple):
    """What the device knows of the step before, and the host does not yet."""

    tokens: Tensor  # of each row that it has sampled; negative where none counts
    # For each row of this step, the drafts that its sequence lost in that one. None if no drafts.
    position_shifts: Tensor | None = None


class SamplingWork(NamedTuple):
    """The sampler's share of a step. The logits have a row for each sample, then for each score."""

    sampled: Sequence[SampledRow]
    scored: Sequence[ScoredRow]
    rows: PackedRows
    reported: dict[int, int]  # the sampled rows that report logprobs, and of how many best tokens
    has_processors: bool
    for_drafts: bool  # which report nothing, and may stay on the device
    uploads: dict[str, numpy.ndarray]  # to go to the model's device with the batch


class Sampler:
    """Samples in two calls: `prepare` before the model runs, and `sample` on its logits."""

    def __init__(
        self,
        num_tokens: int,
        kernels: CpuKernels | None,
        device: torch.device,
        offload: bool,
        *,
        processed_logprobs: bool = False,
        triton: bool = True,
    ) -> None:
        """Ids from `num_tokens` up are never sampled, since the tokenizer cannot decode them.

        With `processed_logprobs`, a sample reports the distribution that it was sampled from.
        """
        self.offloaded = offload and device != HOST
        self.device = HOST if offload else device
        self.packer = RowPacker(self.device)
        self._num_tokens = num_tokens
        self._kernels = kernels
        self._triton = triton
        self._logprobs = functools.partial(ops.logprobs, kernels=kernels, triton=triton)
        self._processed_logprobs = processed_logprobs

    def prepare(
        self,
        sampled: Sequence[SampledRow],
        scored: Sequence[ScoredRow] = (),
        for_drafts: bool = False,
    ) -> SamplingWork:
        """Packs what the sampled and the scored rows need, on the host."""
        rows = self.packer.pack(sampled, for_drafts)
        reported = {}
        has_processors = False
        for row in rows.with_extras:
            state, _ = sampled[row]
            if state.params.logprobs is not None and not for_drafts:
                reported[row] = state.params.logprobs
            if state.params.logits_processors:
                has_processors = True
        if reported:
            rows.arrays.update(logprobs.arrays_for(sampled, reported))

        uploads = {}
        if scored:
            uploads["scored_tokens"] = numpy.array([token for _, token in scored], numpy.int32)
        if not self.offloaded:
            uploads |= rows.arrays
        return SamplingWork(sampled, scored, rows, reported, has_processors, for_drafts, uploads)

    def sample(
        self,
        logits: Tensor,
        work: SamplingWork,
        uploaded: Mapping[str, Tensor],
        previous: Previous | None = None,
        fetched: Download | None = None,
    ) -> "PendingSamples":
        """Starts the work. `uploaded` holds `work.uploads` on the logits' device.

        `fetched` is the sampled rows' copy for an offloaded sampler, if that has been started.
        """
        results: dict[str, Tensor] = {}
        num_sampled = len(work.sampled)
        if work.scored:
            count = max(state.params.prompt_logprobs or 0 for state, _ in work.scored)
            results["score_logprobs"], results["score_best"] = self._logprobs(
                logits[num_sampled:], uploaded["scored_tokens"], count
            )
            logits = logits[:num_sampled]
        if work.sampled:
            if self.offloaded:
                logits = (fetched or Download({"logits": logits})).wait()["logits"]
                uploaded = upload(work.rows.arrays, HOST)
            results |= self._sample_rows(logits, work, uploaded, previous)
        return PendingSamples(work, results)

    def _sample_rows(
        self,
        logits: Tensor,
        work: SamplingWork,
        uploaded: Mapping[str, Tensor],
        previous: Previous | None,
    ) -> dict[str, Tensor]:
        allowed = logits
        if logits.shape[1] > self._num_tokens:
            allowed = logits[:, : self._num_tokens]
        if work.has_processors:
            allowed = run_hooks(allowed, work.sampled)
        rows = self.packer.unpack(work.rows, uploaded)
        if previous is not None:
            rows = _caught_up(rows, previous)
        if self._processed_logprobs and work.reported:
            tokens, logits = ops.sample_and_process(allowed, rows, self._kernels, self._triton)
        else:
            tokens = ops.sample(allowed, rows, self._kernels, self._triton)
        results = {"tokens": tokens}

        if work.reported:
            results |= logprobs.of_samples(logits, tokens, work.reported, uploaded, self._logprobs)
        return results


class PendingSamples:
    """A step's results on their way to the host."""

    def __init__(self, work: SamplingWork, results: Mapping[str, Tensor]) -> None:
        self.tokens = results.get("tokens")  # still on the sampler's device, for the next step
        self._work = work
        self._results = results
        self._download = None if work.for_drafts else Download(results)

    def wait(self) -> list[Sample]:
        """Returns a sample for each sampled row. Scores go to their sequences' states."""
        work = self._work
        download = self._download or Download(self._results)
        results = {name: tensor.tolist() for name, tensor in download.wait().items()}
        if work.scored:
            logprobs.record_scores(work.scored, results)
        samples = list(map(Sample, results.get("tokens", [])))
        if work.reported:
            for row, entry in logprobs.entries(work.sampled, work.reported, results):
                samples[row] = Sample(entry.token_id, entry)
        return samples


def _caught_up(rows: SamplingRows, previous: Previous) -> SamplingRows:
    """Returns the rows with their pending tokens filled in, and their true positions."""
    if previous.position_shifts is not None:
        positions = rows.settings.view(-1, NUM_SETTINGS)[:, SETTING_COLUMNS["position"]]
        positions -= previous.position_shifts[: len(positions)]
    if rows.most_recent:
        return rows._replace(recent=resolve_pending(rows.recent, previous.tokens))
    return rows
