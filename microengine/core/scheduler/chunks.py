"""Chunked prefill: shares what is left of a step's budget among the prompts."""

from collections import abc

from .blocks import BlockPool, S
from .plan import MAX_EXTRA_ROWS, Span
from .sequence import Sequence

_SHORT = 4  # a prompt this many times shorter than what is left of another need not wait for it


def plan_chunks(pool: BlockPool, prompts: list[S], budget: int) -> list[Span[S]]:
    """Shares `budget` tokens among the prompts: up to half to short ones, the rest in order."""
    prompts.sort(key=lambda prompt: prompt.sort_key)
    shares = _shares_of_the_short(prompts, budget // 2)
    held_back = sum(shares.values())

    chunks = []
    spare_rows = MAX_EXTRA_ROWS
    for sequence in prompts:
        held_back -= shares.get(sequence, 0)
        chunk = _chunk(pool, sequence, budget - held_back, spare_rows)
        if chunk is not None:
            chunks.append(chunk)
            budget -= chunk.end - chunk.start
            spare_rows -= len(chunk.scored)
    return chunks


def _chunk(pool: BlockPool, sequence: S, max_tokens: int, max_scored: int) -> Span[S] | None:
    """Plans the next part of one prompt, if the limits leave room for any."""
    start = sequence.num_computed
    length = sequence.length
    end = pool.chunk_end(sequence, start, min(length, start + max_tokens))
    first_scored = length - 1 - sequence.num_unscored
    if sequence.num_unscored > max_scored:
        end = min(end, first_scored + max_scored)
    if end <= start:
        return None
    scored = range(first_scored, min(end, length - 1))
    sequence.num_computed = end
    sequence.num_unscored -= len(scored)
    if end == length:
        sequence.num_pending += 1
    return Span(sequence, start, end, length, sequence.num_admissions, scored)


def may_overtake(length: int, prompts: abc.Sequence[Sequence], budget: int) -> bool:
    """Returns whether a prompt is short beside those in prefill, and would get a share."""
    lengths = [prompt.num_left for prompt in prompts]
    no_longer = sum(other for other in lengths if other <= length)
    return _SHORT * length <= max(lengths, default=0) and no_longer < budget // 2


def _shares_of_the_short(prompts: abc.Sequence[S], budget: int) -> dict[S, int]:
    """Divides `budget` among the prompts that are behind a much longer one, shortest first."""
    short = []
    longest = 0
    for prompt in prompts:
        if _SHORT * prompt.num_left <= longest:
            short.append(prompt)
        longest = max(longest, prompt.num_left)

    shares = {}
    for prompt in sorted(short, key=lambda prompt: prompt.num_left):
        shares[prompt] = min(prompt.num_left, budget)
        budget -= shares[prompt]
    return shares
