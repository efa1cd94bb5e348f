"""Holds the sampler to its reference, and CUDA graphs to the steps that they were recorded from."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from microengine_kernels.transfer import HOST, upload

from ..core.sampling.masks import BannedTokens, Masks
from ..core.sampling.params import SamplingParams
from ..core.sampling.sampler import Sampler
from ..core.sampling.state import SamplingState
from ..core.scheduler.plan import Span
from ..core.scheduler.sequence import Sequence
from ..core.worker.batch_builder import dummy_sequence
from ..core.worker.runner import ModelRunner
from ..errors import describe
from .trial import logits_of, random_text

_SAMPLED_ROWS = 16
_LOGPROB_TOLERANCE = 1e-4
_REPLAYED_TOKENS = 9
_INEXACT_TOLERANCE = 0.1  # of the largest logit, where padding may change how a step rounds


def sampler_fault(
    make_sampler: Callable[[], Sampler],
    reference: Sampler,
    size: int,
    device: torch.device,
    dtype: torch.dtype,
) -> str | None:
    """Says how a sampler's tokens or logprobs differ from the reference's, if they do."""
    generator = torch.Generator().manual_seed(0)
    logits = (3 * torch.randn(_SAMPLED_ROWS + 1, size, generator=generator)).to(dtype)
    expected_tokens, expected_logprobs = _samples(reference, logits, HOST)
    try:
        tokens, logprobs = _samples(make_sampler(), logits, device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a compiler or a driver may raise anything
        return f"it does not compile or run ({describe(error)})"
    if tokens != expected_tokens:
        return "it samples other tokens"
    if not torch.allclose(logprobs, expected_logprobs, rtol=0, atol=_LOGPROB_TOLERANCE):
        return "it gives other logprobs"
    return None


def _samples(sampler: Sampler, logits: Tensor, device: torch.device) -> tuple[list[int], Tensor]:
    """Samples with each kind of filter in turn, penalising the best tokens, and scores a row."""
    size = logits.shape[1]
    base = SamplingParams(
        repetition_penalty=1.5,
        frequency_penalty=1,
        allowed_token_ids=tuple(range(size // 9, size)),
        logprobs=3,
        prompt_logprobs=0,
    )
    masks = Masks(base, size, frozenset(), BannedTokens())
    base = base.replace(allowed_token_ids=None)
    kinds: list[dict[str, float]] = [
        {"temperature": 0},
        {"top_p": 0.8},
        {"top_k": 20},
        {"min_p": 0.1},
    ]
    rows = []
    for row, best in enumerate(logits[:-1].float().topk(min(5, size)).indices.tolist()):
        params = base.replace(seed=row, **kinds[row % len(kinds)])
        rows.append((SamplingState(params, best[:3], masks), best[2:]))

    scored = rows[0][0]
    work = sampler.prepare(rows, [(scored, 0)])
    samples = sampler.sample(logits.to(device), work, upload(work.uploads, device)).wait()
    assert scored.prompt_logprobs
    entries = [scored.prompt_logprobs[-1], *(sample.logprob for sample in samples)]
    logprobs = [entry.logprob if entry else math.nan for entry in entries]
    return [sample.token for sample in samples], torch.tensor(logprobs)


def graph_fault(runner: ModelRunner) -> str | None:
    """Replays a padded graph of each kind, and says how it differs from the eager step, if it does.

    It writes to the first blocks of the cache, so no request may have run yet.
    """
    cache = runner.cache
    text = Sequence(random_text(_REPLAYED_TOKENS), _REPLAYED_TOKENS + 1)
    text.blocks = text.window_blocks = list(range(math.ceil(_REPLAYED_TOKENS / cache.block_size)))
    if len(text.blocks) > min(cache.spare_block, cache.spare_window_block or cache.spare_block):
        return "the KV pool is too small to check them"
    decode = Span(dummy_sequence(1, cache), start=0, end=1, length=1)
    steps = [[Span(text, 0, 5, 5)], [decode, decode, Span(text, 5, 6, 6)], [Span(text, 6, 9, 7)]]

    forward_pass = runner.passes[0]
    graphs, forward_pass.graphs = forward_pass.graphs, None
    expected = torch.cat([logits_of(runner, plan) for plan in steps])
    forward_pass.graphs = graphs
    replayed = torch.cat([logits_of(runner, plan) for plan in steps])
    tolerance = 0 if runner.model.backend.exact else _INEXACT_TOLERANCE
    if (replayed - expected).abs().max() <= tolerance * expected.abs().max():  # NaN is not
        return None
    return "a replay's logits differ from the eager step's"
