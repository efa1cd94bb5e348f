"""Computes and names the logprobs that a step reports."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from microengine_kernels.rows import NO_TOKEN

from ...outputs import TokenLogprob
from .rows import SampledRow
from .state import SamplingState

# The sampled rows that report logprobs, each with its number of best tokens.
Reported = Mapping[int, int]


def arrays_for(sampled: Sequence[SampledRow], reported: Reported) -> dict[str, numpy.ndarray]:
    """Returns what `of_samples` needs on the device."""
    arrays = {"reported_rows": numpy.array(list(reported), numpy.int32)}
    named = [sampled[row][0].params.logprob_token_ids or () for row in reported]
    if width := max(map(len, named)):
        padded = [ids + (0,) * (width - len(ids)) for ids in named]
        arrays["named_ids"] = numpy.array(padded, numpy.int32)
    return arrays


def of_samples(
    logits: Tensor,
    tokens: Tensor,
    reported: Reported,
    uploaded: Mapping[str, Tensor],
    logprobs: Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]],
) -> dict[str, Tensor]:
    if len(reported) < len(tokens):
        logits = logits.index_select(0, uploaded["reported_rows"])
        tokens = tokens.index_select(0, uploaded["reported_rows"])
    values, best = logprobs(logits, tokens, max(reported.values()))
    results = {"sample_logprobs": values, "sample_best": best}
    if "named_ids" in uploaded:  # their logprobs differ from the sampled token's as their logits do
        ids = torch.cat([tokens[:, None], uploaded["named_ids"]], dim=1)
        named = logits.gather(1, ids.clamp(0, logits.shape[1] - 1).long()).float()
        named = torch.where(ids < logits.shape[1], named, -torch.inf)
        results["named_logprobs"] = named[:, 1:] - named[:, :1] + values[:, :1]
    return results


def record_scores(scored: Sequence[tuple[SamplingState, int]], results: Mapping[str, Any]) -> None:
    for index, (state, token) in enumerate(scored):
        best = results["score_best"][index][: state.params.prompt_logprobs]
        assert state.prompt_logprobs
        state.prompt_logprobs.append(_entry(token, results["score_logprobs"][index], best))


def entries(
    sampled: Sequence[SampledRow], reported: Reported, results: Mapping[str, Any]
) -> Iterator[tuple[int, TokenLogprob]]:
    """Yields each reported row that has a token, with its entry."""
    for index, (row, count) in enumerate(reported.items()):
        token = results["tokens"][row]
        if token == NO_TOKEN:
            continue
        entry = _entry(
            token, results["sample_logprobs"][index], results["sample_best"][index][:count]
        )
        if ids := sampled[row][0].params.logprob_token_ids:
            for named, logprob in zip(ids, results["named_logprobs"][index], strict=False):
                if logprob > -math.inf:
                    entry.top_logprobs.setdefault(named, logprob)
        yield row, entry


def _entry(token: int, logprobs: list[float], best: list[int]) -> TokenLogprob:
    """Names a row of `ops.logprobs`, which has the token's own value and then the best tokens'."""
    top = dict(zip(best, logprobs[1:], strict=False))
    # Tokens that cannot be sampled come last, and JSON has no way to write their -inf.
    while top and top[best[len(top) - 1]] == -math.inf:
        top.popitem()
    return TokenLogprob(token, logprobs[0], top)
