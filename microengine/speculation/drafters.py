"""The sources of drafts, and the choice among them."""

import itertools
from collections.abc import Callable, Sequence

from ..core.request import Request
from ..core.scheduler.plan import Span
from .draft_model import DraftModel
from .drafter import LEAST_CHANCE, Drafter, DrafterInputs, Wanted
from .grammar import GrammarDrafter
from .ngram import NgramDrafter
from .prediction import PredictionDrafter
from .replies import ReplyDrafter

_NewDrafter = Callable[[DrafterInputs], Drafter]

# These have drafts only for a request that has a grammar or a prediction.
_GIVEN: list[_NewDrafter] = [GrammarDrafter, PredictionDrafter]
_FOUND: list[_NewDrafter] = [NgramDrafter, ReplyDrafter]
# By the value of the option `speculation`.
DRAFTERS: dict[str, list[_NewDrafter]] = {
    "ngram": [*_GIVEN, *_FOUND],
    "draft": [*_GIVEN, *_FOUND, DraftModel],
    "mtp": [*_GIVEN, *_FOUND, DraftModel],
}


class BestDrafter:
    """A `Drafter` that takes, for each span, the source with the most expected tokens."""

    def __init__(self, speculation: str, given: DrafterInputs, is_fixed: bool) -> None:
        """A fixed number of drafts comes from the model, if there is one."""
        kinds = DRAFTERS[speculation]
        if is_fixed and DraftModel in kinds:
            kinds = [*_GIVEN, DraftModel]
        self.sources = [kind(given) for kind in kinds]
        self._least_chance = 0 if is_fixed else LEAST_CHANCE
        self._chosen: dict[Request, Drafter] = {}

    @property
    def sees_past_pending(self) -> bool:
        return all(source.sees_past_pending for source in self.sources)

    def chances(self, span: Span[Request], limit: int) -> list[float]:
        best: list[float] = []
        for source in self.sources:
            found = source.chances(span, limit)
            chances = list(itertools.takewhile(lambda chance: chance >= self._least_chance, found))
            if sum(chances) > sum(best):
                best = chances
                self._chosen[span.sequence] = source
        return best

    def seconds(self, sequence: Request, depth: int, others: int) -> float:
        return self._chosen[sequence].seconds(sequence, depth, others)

    def draft(self, wanted: Sequence[Wanted]) -> list[list[int]]:
        drafts: dict[Request, list[int]] = {}
        for source in self.sources:
            if own := [each for each in wanted if self._chosen[each.span.sequence] is source]:
                drafts.update(
                    zip((each.span.sequence for each in own), source.draft(own), strict=True)
                )
        return [drafts[each.span.sequence] for each in wanted]

    def release(self, sequence: Request) -> None:
        self._chosen.pop(sequence, None)
        for source in self.sources:
            source.release(sequence)
