"""Drafts the text that a request's grammar forces."""

import time
from collections.abc import Sequence

from ..core.request import Request
from ..core.sampling.masks import MASK_TIMEOUT
from ..core.scheduler.plan import Span
from .drafter import DrafterInputs, Wanted

_CHANCE = 0.95  # that the model spells the next part of that text in the usual way


class GrammarDrafter:
    """A `Drafter`. The masks that it passes on its way are those that its drafts' rows need."""

    sees_past_pending = True

    def __init__(self, _: DrafterInputs) -> None:
        pass

    def chances(self, span: Span[Request], limit: int) -> list[float]:
        return [_CHANCE**depth for depth in range(1, len(_forced(span)[:limit]) + 1)]

    def seconds(self, sequence: Request, depth: int, others: int) -> float:
        return 0.0

    def draft(self, wanted: Sequence[Wanted]) -> list[list[int]]:
        return [list(_forced(span)[:count]) for span, count in wanted]

    def release(self, sequence: Request) -> None:
        pass


def _forced(span: Span[Request]) -> Sequence[int]:
    grammar = span.sequence.sampling.grammar
    if grammar is None:
        return ()
    return grammar.forced_tokens(time.monotonic() + MASK_TIMEOUT)[span.num_pending :]
