"""Drafts what followed an earlier occurrence of the text's ending, in that same text."""

from collections.abc import Sequence

from ..core.request import Request
from .copying import GRAM_SIZES, Copier, CopyingDrafter, as_text
from .drafter import Acceptance


class _OwnText(Copier):
    def __init__(self, tokens: list[int], prompt: str, priors: Sequence[Acceptance]) -> None:
        """`prompt` is `as_text` of the prompt's tokens but the last, which its choices share."""
        super().__init__(tokens, len(prompt), priors)
        self._prompt = prompt
        self._reply_start = max(0, len(prompt) - GRAM_SIZES[0])  # a match may span the two
        self._reply = prompt[self._reply_start :]

    def _see(self, token: int) -> None:
        super()._see(token)
        self._reply += chr(token)

    def _find(self, gram: list[int]) -> tuple[Sequence[int], int] | None:
        wanted = as_text(gram)
        if (start := self._reply.rfind(wanted, 0, -1)) >= 0:
            return self._tokens, self._reply_start + start + len(gram)
        if (start := self._prompt.rfind(wanted)) >= 0:
            return self._tokens, start + len(gram)
        return None


class NgramDrafter(CopyingDrafter):
    _latest: tuple[list[int], str] = ([], "")  # the latest prompt, and the same as text

    def _new_copier(self, sequence: Request) -> Copier:
        prompt = sequence.token_ids[: sequence.prompt_length - 1]
        if prompt != self._latest[0]:
            self._latest = prompt, as_text(prompt)
        return _OwnText(sequence.token_ids, self._latest[1], self._priors)
