"""Turns a step's logits into tokens."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from microengine_kernels import CpuKernels
from microengine_kernels import sampling as ops

from ..outputs import TokenLogprob
from .state import SamplingState


class Sample(NamedTuple):
    token: int | None  # None when the row's logits were not finite
    logprob: TokenLogprob | None


def pack_rows(states: Sequence[SamplingState], device: torch.device) -> ops.SamplingRows:
    floats, ints, seen = array("f"), array("i"), array("i")
    for state in states:
        floats.extend(state.floats)
        ints.extend((state.top_k, *state.noise_key(), len(seen) // 2, len(state.seen) // 2))
        seen.extend(state.seen)
    seen.extend((0, 0))  # torch cannot wrap an empty buffer
    return ops.SamplingRows(
        torch.frombuffer(floats, dtype=torch.float32).view(len(states), -1).to(device),
        torch.frombuffer(ints, dtype=torch.int32).view(len(states), -1).to(device),
        torch.frombuffer(seen, dtype=torch.int32).view(-1, 2).to(device),
    )


class Sampler:
    def __init__(self, num_tokens: int, cpu_kernels: CpuKernels | None) -> None:
        """Ids from `num_tokens` up are padding that the tokenizer cannot decode, and are never drawn."""
        self._num_tokens = num_tokens
        self._kernels = cpu_kernels

    def __call__(self, logits: Tensor, states: Sequence[SamplingState]) -> list[Sample]:
        if not states:
            return []
        tokens = ops.sample(logits[:, : self._num_tokens], pack_rows(states, logits.device), self._kernels)
        samples = [Sample(None if token == ops.NO_TOKEN else token, None) for token in tokens.tolist()]
        wanted = {row: count for row, state in enumerate(states) if (count := state.params.logprobs) is not None}
        if not wanted:
            return samples

        if len(wanted) < len(states):
            rows = torch.tensor(list(wanted)).to(logits.device)
            logits, tokens = logits[rows], tokens[rows]
        values, best = ops.logprobs(logits, tokens, max(wanted.values()), self._kernels)
        for (row, count), (own, *best_values), best_ids in zip(
            wanted.items(), values.tolist(), best.tolist(), strict=True
        ):
            if (token := samples[row].token) is not None:
                top = dict(zip(best_ids[:count], best_values, strict=False))
                samples[row] = Sample(token, TokenLogprob(token, own, top))
        return samples
