"""A sequence as the worker sees it: the scheduler's tokens, and how to sample the next."""

from ..sampling.rows import Draw
from ..sampling.sampler import Score
from ..sampling.state import SamplingState
from ..scheduler.plan import Plan
from ..scheduler.sequence import Media, Sequence


class SampledSequence(Sequence):
    """A `Sequence` with its sampling state."""

    def __init__(self, sampling: SamplingState, max_length: int, media: Media | None) -> None:
        params = sampling.params
        prompt = sampling.prompt_token_ids
        super().__init__(prompt, max_length, params.priority, params.cache_salt, media)
        self.sampling = sampling


def logit_rows(plan: Plan[SampledSequence]) -> tuple[list[Draw], list[Score]]:
    """Says what the sampler does with each row of a plan's logits, in the order of the rows."""
    draws: list[Draw] = []
    scores: list[Score] = []
    for span in plan:
        sequence = span.sequence
        if span.drafts:
            # Each draw follows the tokens up to its own position.
            ahead = span.tokens_ahead
            for position in span.drawn:
                draws.append((sequence.sampling, ahead[: position + 1 - len(sequence.token_ids)]))
        elif span.end >= span.length:
            draws.append((sequence.sampling, span.tokens_ahead))
        if span.scored:
            scores += [(sequence.sampling, sequence.token_ids[at + 1]) for at in span.scored]
    return draws, scores
