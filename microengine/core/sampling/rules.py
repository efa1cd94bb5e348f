"""What the sampler asks of the rules that follow a reply's text. `reply_rules/` implements it."""

from collections.abc import Sequence
from typing import Protocol

import numpy


class ReplyRules(Protocol):
    """The rules' state after some tokens. It never changes, so drafts need nothing taken back."""

    @property
    def forced_token(self) -> int | None:
        """The token that must come next, such as one that closes a thought."""

    @property
    def is_looping(self) -> bool:
        """Whether the reply has fallen into a loop, and should end."""

    def after(self, tokens: Sequence[int]) -> "ReplyRules": ...

    def subtractions(self) -> numpy.ndarray:
        """Returns int32 `[tokens, 2]`: a token, and the bits of what is taken off its logit."""
