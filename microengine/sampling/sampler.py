"""Turns a step's logits into tokens, on the model's device or on the host."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from microengine_kernels import CpuKernels
from microengine_kernels import sampling as ops
from microengine_kernels.rows import NO_TOKEN
from microengine_kernels.transfer import HOST, Download, Words, can_pin, fill_unseen, send

from ..outputs import TokenLogprob
from .hooks import run_hooks
from .rows import Draw, PackedRows, RowPacker
from .state import SamplingState

# A row of logits inside a prompt: its sequence's state, and the prompt's next token.
Score = tuple[SamplingState, int]


class Sample(NamedTuple):
    token: int  # NO_TOKEN when none could be drawn
    logprob: TokenLogprob | None = None


class Work(NamedTuple):
    """The sampler's share of a step. The logits have a row for each draw, and then one for each score."""

    draws: Sequence[Draw]
    scores: Sequence[Score]
    rows: PackedRows
    wanted: dict[int, int]  # the draws that report logprobs, and of how many best tokens
    uploads: list[Words]  # to go to the model's device with the batch


class Sampler:
    def __init__(
        self, num_tokens: int, kernels: CpuKernels | None, device: torch.device, offload: bool
    ) -> None:
        """Ids from `num_tokens` up are padding that the tokenizer cannot decode, and are never drawn."""
        self.offloaded = offload and device != HOST
        self.device = HOST if offload else device
        self.packer = RowPacker(self.device)
        self._num_tokens, self._kernels = num_tokens, kernels
        self._host_logits = torch.empty(0, dtype=torch.uint8, device=HOST)

    def prepare(self, draws: Sequence[Draw], scores: Sequence[Score] = ()) -> Work:
        rows = self.packer.pack(draws)
        wanted = {
            row: count
            for row, (state, _) in enumerate(draws)
            if (count := state.params.logprobs) is not None
        }
        rows.parts.append(array("i", wanted))
        targets = array("i", [token for _, token in scores])
        return Work(
            draws, scores, rows, wanted, [targets] if self.offloaded else [targets, *rows.parts]
        )

    def __call__(
        self, logits: Tensor, work: Work, uploaded: Sequence[Tensor], unseen: Tensor | None = None
    ) -> "Samples":
        targets, *parts = uploaded
        results: list[Tensor] = []
        if work.scores:
            count = max(state.params.prompt_logprobs or 0 for state, _ in work.scores)
            results += ops.logprobs(logits[len(work.draws) :], targets, count, self._kernels)
            logits = logits[: len(work.draws)]
        if not work.draws:
            return Samples(work, None, results)

        if self.offloaded:
            logits, parts = self._fetch(logits), list(send(work.rows.parts, HOST))
        allowed = logits[:, : self._num_tokens] if logits.shape[1] > self._num_tokens else logits
        if any(state.params.logits_processors for state, _ in work.draws):
            allowed = run_hooks(allowed, work.draws)
        rows = self.packer.unpack(work.rows, parts[:-1])
        fill_unseen(rows.recent, unseen)
        tokens = chosen = ops.sample(allowed, rows, self._kernels)
        if work.wanted:
            if len(work.wanted) < len(work.draws):
                logits, chosen = (
                    logits.index_select(0, parts[-1]),
                    tokens.index_select(0, parts[-1]),
                )
            results += ops.logprobs(logits, chosen, max(work.wanted.values()), self._kernels)
        return Samples(work, tokens, results)

    def _fetch(self, logits: Tensor) -> Tensor:
        """The copy has ended when this returns, so the next step may reuse the buffer."""
        size = logits.numel() * logits.element_size()
        if size > len(self._host_logits):
            capacity = 1 << (size - 1).bit_length()
            self._host_logits = torch.empty(
                capacity, dtype=torch.uint8, device=HOST, pin_memory=can_pin(logits.device)
            )
        return self._host_logits[:size].view(logits.dtype).view(logits.shape).copy_(logits)


class Samples:
    """A step's results on their way to the host. `tokens` stays on the sampler's device."""

    def __init__(self, work: Work, tokens: Tensor | None, logprobs: list[Tensor]) -> None:
        self.tokens, self._work = tokens, work
        self._download = Download(logprobs if tokens is None else [*logprobs, tokens])

    def wait(self) -> list[Sample]:
        """A sample for each draw. Scores go to their states."""
        work, results = self._work, [tensor.tolist() for tensor in self._download.wait()]
        tokens = results.pop() if work.draws else []
        samples = [Sample(token) for token in tokens]
        if work.scores:
            for (state, token), values, best in zip(
                work.scores, results[0], results[1], strict=True
            ):
                state.prompt_logprobs.append(
                    _entry(token, values, best[: state.params.prompt_logprobs])
                )
        if work.wanted:
            for (row, count), values, best in zip(
                work.wanted.items(), results[-2], results[-1], strict=True
            ):
                if tokens[row] != NO_TOKEN:
                    samples[row] = Sample(tokens[row], _entry(tokens[row], values, best[:count]))
        return samples


def _entry(token: int, values: list[float], best: list[int]) -> TokenLogprob:
    return TokenLogprob(token, values[0], dict(zip(best, values[1:], strict=False)))
