"""Turns a step's logits into tokens, on the model's device or on the host."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy
import torch
from torch import Tensor

from microengine_kernels import CpuKernels
from microengine_kernels import sampling as ops
from microengine_kernels.rows import NO_TOKEN, NUM_SETTINGS, SETTING_COLUMNS, SamplingRows
from microengine_kernels.transfer import HOST, Download, can_pin, upload

from ..batch import resolve_pending
from ..outputs import TokenLogprob
from .hooks import run_hooks
from .rows import Draw, PackedRows, RowPacker
from .state import SamplingState

# A row of logits inside a prompt. It has its sequence's state, and the prompt's next token.
Score = tuple[SamplingState, int]


class Sample(msgspec.Struct, frozen=True, gc=False):
    """The result of one draw."""

    token: int  # NO_TOKEN when none could be drawn
    logprob: TokenLogprob | None = None


class Previous(NamedTuple):
    """What the device knows of the step before, and the host does not yet."""

    tokens: Tensor  # of each of that step's draws; negative where none counts
    # For each row of this step, the drafts that its sequence lost in that one. None if no drafts.
    position_shifts: Tensor | None = None


class SamplingWork(NamedTuple):
    """The sampler's share of a step. The logits have a row for each draw, then for each score."""

    draws: Sequence[Draw]
    scores: Sequence[Score]
    rows: PackedRows
    reported: dict[int, int]  # the draws that report logprobs, and of how many best tokens
    has_processors: bool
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
    ) -> None:
        """Ids from `num_tokens` up are never drawn, since the tokenizer cannot decode them.

        With `processed_logprobs`, a draw reports the distribution that it was drawn from.
        """
        self.offloaded = offload and device != HOST
        self.device = HOST if offload else device
        self.packer = RowPacker(self.device)
        self._num_tokens = num_tokens
        self._kernels = kernels
        self._processed_logprobs = processed_logprobs
        self._host_logits = torch.empty(0, dtype=torch.uint8, device=HOST)

    def prepare(
        self, draws: Sequence[Draw], scores: Sequence[Score] = (), with_logprobs: bool = True
    ) -> SamplingWork:
        """Packs what the draws and scores need, on the host."""
        rows = self.packer.pack(draws)
        reported = {}
        has_processors = False
        for row in rows.with_extras:
            state, _ = draws[row]
            if with_logprobs and state.params.logprobs is not None:
                reported[row] = state.params.logprobs
            if state.params.logits_processors:
                has_processors = True
        if reported:
            rows.arrays["reported_rows"] = numpy.array(list(reported), numpy.int32)

        uploads = {}
        if scores:
            uploads["scored_tokens"] = numpy.array([token for _, token in scores], numpy.int32)
        if not self.offloaded:
            uploads |= rows.arrays
        return SamplingWork(draws, scores, rows, reported, has_processors, uploads)

    def sample(
        self,
        logits: Tensor,
        work: SamplingWork,
        uploaded: Mapping[str, Tensor],
        previous: Previous | None = None,
    ) -> "PendingSamples":
        """Starts the work. `uploaded` holds `work.uploads` on the logits' device."""
        results: dict[str, Tensor] = {}
        num_draws = len(work.draws)
        if work.scores:
            count = max(state.params.prompt_logprobs or 0 for state, _ in work.scores)
            results["score_logprobs"], results["score_best"] = ops.logprobs(
                logits[num_draws:], uploaded["scored_tokens"], count, self._kernels
            )
            logits = logits[:num_draws]
        if work.draws:
            if self.offloaded:
                logits = self._fetch(logits)
                uploaded = upload(work.rows.arrays, HOST)
            results |= self._draw(logits, work, uploaded, previous)
        return PendingSamples(work, results)

    def _draw(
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
            allowed = run_hooks(allowed, work.draws)
        rows = self.packer.unpack(work.rows, uploaded)
        if previous is not None:
            rows = _caught_up(rows, previous)
        if self._processed_logprobs and work.reported:
            tokens, logits = ops.sample_and_process(allowed, rows, self._kernels)
        else:
            tokens = ops.sample(allowed, rows, self._kernels)
        results = {"tokens": tokens}

        if work.reported:
            if len(work.reported) < len(work.draws):
                logits = logits.index_select(0, uploaded["reported_rows"])
                tokens = tokens.index_select(0, uploaded["reported_rows"])
            results["draw_logprobs"], results["draw_best"] = ops.logprobs(
                logits, tokens, max(work.reported.values()), self._kernels
            )
        return results

    def _fetch(self, logits: Tensor) -> Tensor:
        """Copies logits to a host buffer, and waits, so that the next step may reuse the buffer."""
        size = logits.numel() * logits.element_size()
        if size > len(self._host_logits):
            capacity = 1 << (size - 1).bit_length()
            self._host_logits = torch.empty(
                capacity, dtype=torch.uint8, device=HOST, pin_memory=can_pin(logits.device)
            )
        return self._host_logits[:size].view(logits.dtype).view(logits.shape).copy_(logits)


class PendingSamples:
    """A step's results on their way to the host."""

    def __init__(self, work: SamplingWork, results: Mapping[str, Tensor]) -> None:
        self.tokens = results.get("tokens")  # still on the sampler's device, for the next step
        self._work = work
        self._download = Download(results)

    @property
    def reads_tokens(self) -> bool:
        """Whether some sequence's next draw needs this step's token on the host."""
        states = [self._work.draws[row][0] for row in self._work.rows.with_extras]
        return any(state.reads_tokens for state in states)

    def wait(self) -> list[Sample]:
        """Returns a sample for each draw. The scores go to their sequences' states."""
        work = self._work
        results = {name: tensor.tolist() for name, tensor in self._download.wait().items()}
        for index, (state, token) in enumerate(work.scores):
            best = results["score_best"][index][: state.params.prompt_logprobs]
            state.prompt_logprobs.append(_entry(token, results["score_logprobs"][index], best))

        tokens = results.get("tokens", [])
        samples = list(map(Sample, tokens))
        for index, (row, count) in enumerate(work.reported.items()):
            token = tokens[row]
            if token != NO_TOKEN:
                best = results["draw_best"][index][:count]
                samples[row] = Sample(token, _entry(token, results["draw_logprobs"][index], best))
        return samples


def _caught_up(rows: SamplingRows, previous: Previous) -> SamplingRows:
    """Returns the rows with their pending tokens filled in, and their true positions."""
    if previous.position_shifts is not None:
        positions = rows.settings.view(-1, NUM_SETTINGS)[:, SETTING_COLUMNS["position"]]
        positions -= previous.position_shifts[: len(positions)]
    if rows.most_recent:
        return rows._replace(recent=resolve_pending(rows.recent, previous.tokens))
    return rows


def _entry(token: int, logprobs: list[float], best: list[int]) -> TokenLogprob:
    """Names a row of `ops.logprobs`, which has the token's own value and then the best tokens'."""
    top = dict(zip(best, logprobs[1:], strict=False))
    # Tokens that cannot be drawn come last, and JSON has no way to write their -inf.
    while top and top[best[len(top) - 1]] == -math.inf:
        top.popitem()
    return TokenLogprob(token, logprobs[0], top)
