"""Follows a reply into and out of its thought, and closes that in the model's own way."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..chat.forms import ReasoningFormat
from ..text.tokenizer import Tokenizer


class Closer(NamedTuple):
    """One way of setting a thought apart."""

    opening: bytes
    closing: bytes
    reopening: bytes  # what starts a further thought
    token_ids: list[int]  # that close it
    num_inside: int  # of those, how many are still a part of the thought

    @classmethod
    def of(cls, form: ReasoningFormat, tokenizer: Tokenizer, may_call: bool) -> "Closer":
        # Models end a thought in tags with a newline. A header rules out another thought.
        lead = "\n" if form.closing == "</think>" else ""
        header = form.next_message + ("" if may_call else form.answer)
        token_ids = tokenizer.encode(lead + form.closing + header, add_special_tokens=False)
        while not tokenizer.token_bytes(token_ids[0]).strip(b" "):  # SentencePiece's own space
            del token_ids[0]
        texts = [
            b"".join(map(tokenizer.token_bytes, token_ids[:end])) for end in range(len(token_ids))
        ]
        num_inside = sum(form.closing.encode() not in text for text in texts[1:])
        reopening = (form.next_message + form.opening).encode()
        return cls(form.opening.encode(), form.closing.encode(), reopening, token_ids, num_inside)


class Thought(NamedTuple):
    """Where a reply stands. Its tokens count as in the usage's `reasoning_tokens`."""

    budget: float = math.inf
    awaited: Sequence[tuple[bytes, Closer]] = ()  # the texts that would open a thought from here
    inside: Closer | None = None
    text: bytes = b""  # the latest, which may be the start of a marker
    forced: Sequence[int] = ()  # the tokens that are left of a closing

    def after(self, token: int, data: bytes) -> "Thought":
        forced = self.forced[1:] if self.forced[:1] == [token] else self.forced
        closer = self.inside
        if closer is None:
            text = (self.text + data).lstrip()
            closer = next((each for start, each in self.awaited if text.startswith(start)), None)
            if closer is None:
                awaited = [pair for pair in self.awaited if pair[0].startswith(text)]
                return Thought(self.budget, awaited, None, text if awaited else b"", forced)
            return Thought(self.budget - 1, inside=closer).within_budget()

        text = self.text + data
        if closer.closing in text:
            awaited = [(closer.reopening, closer)]
            was_forced = len(forced) < len(self.forced)
            return Thought(self.budget, awaited, forced=forced if was_forced else ())
        text = text[-len(closer.closing) :]
        return Thought(self.budget - 1, (), closer, text, forced).within_budget()

    def within_budget(self) -> "Thought":
        return self.closed() if self.inside and self.budget <= self.inside.num_inside else self

    def closed(self) -> "Thought":
        assert self.inside
        return self._replace(forced=self.forced or self.inside.token_ids)
