"""Drafts from a request's `prediction`, and finds its place there again after each difference."""

from collections.abc import Sequence

from ..core.request import Request
from .copying import Copier, CopyingDrafter, as_text
from .drafter import Acceptance

_FIRST_LENGTH = 2  # at its start, a prediction is trusted as a match of this length is


class PredictionCopier(Copier):
    def __init__(self, sequence: Request, priors: Sequence[Acceptance]) -> None:
        super().__init__(sequence.token_ids, sequence.prompt_length, priors)
        self.copied = sequence.sampling.prediction
        self.length = _FIRST_LENGTH
        self.used = bytearray(len(self.copied))  # 1 for each token that the reply has had
        self._text = as_text(self.copied[:-1])
        self._place = 0  # where the reply last followed it for sure

    def _see(self, token: int) -> None:
        super()._see(token)
        if self.length > _FIRST_LENGTH or self.source == len(self.copied):
            start = max(0, self.source - max(self.length, 1))
            if self.copied[self.source - 1] == token:
                self.used[start : self.source] = b"\1" * (self.source - start)
                self._place = self.source

    def _find(self, gram: list[int]) -> tuple[Sequence[int], int] | None:
        """An edit usually goes on soon after the place that it left."""
        wanted = as_text(gram)
        start = self._text.find(wanted, max(0, self._place - len(gram) + 1))
        if start < 0:
            start = self._text.rfind(wanted)
        return (self.copied, start + len(gram)) if start >= 0 else None


class PredictionDrafter(CopyingDrafter):
    PRIORS = (0.5, 0.8, 0.9, 0.95, 0.97)

    def _new_copier(self, sequence: Request) -> Copier | None:
        return PredictionCopier(sequence, self._priors) if sequence.sampling.prediction else None


class PredictionUse:
    """Counts the predicted tokens that a reply has. Drafts play no part, so no schedule does."""

    def __init__(self, sequence: Request) -> None:
        priors = [Acceptance(prior, memory=1) for prior in PredictionDrafter.PRIORS]
        self._copier = PredictionCopier(sequence, priors)

    def counts(self) -> tuple[int, int]:
        """Returns the numbers of those that were accepted, and of the others."""
        self._copier.catch_up()
        return self._copier.used.count(1), self._copier.used.count(0)
