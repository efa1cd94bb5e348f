"""Says which tokens a sequence may sample next, as a bit for each token."""

import copy
import math
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

import numpy

from .params import SamplingParams

MASK_TIMEOUT = 0.05  # seconds that a step waits for masks, before it goes on without their rows


class Mask(NamedTuple):
    """The tokens that may come next. If the grammar has failed, there are none."""

    bits: bytes
    error: str = ""


class Grammar(Protocol):
    """One reply's state in its grammar. `structured_output/` computes masks beside the steps."""

    @property
    def is_slow(self) -> bool:
        """Whether its masks take so long that no step should wait for one."""

    def record(self, token: int) -> None: ...

    def start_next_mask(self) -> Future[Any] | None:
        """Returns None if the next token's mask is ready."""

    def prepare(self, drafts: Sequence[int], deadline: float) -> bool:
        """Computes the mask after each draft, and returns whether they came by the deadline."""

    def mask(self, drafts: Sequence[int]) -> Mask: ...

    def forced_tokens(self, deadline: float) -> Sequence[int]:
        """Returns the usual tokens of the text that must come next, if they come in time."""

    def close(self) -> None: ...


class BannedTokens(NamedTuple):
    runs: Collection[Sequence[int]] = ()  # of ids, which may not be completed
    at_start: Collection[int] = ()  # which may not be a reply's first


class Masks:
    """A sequence's limits: allowed ids, bad words, `min_tokens` and a grammar.

    Only the grammar has state, so sequences that have none can share their masks.
    """

    def __init__(
        self,
        params: SamplingParams,
        size: int,
        stop_ids: frozenset[int],
        banned: BannedTokens,
    ) -> None:
        """`size` is the number of tokens that can be sampled."""
        bad_words = banned.runs
        self._never_first = list(banned.at_start)
        self.grammar: Grammar | None = None
        self._size = size
        self._min_tokens = params.min_tokens

        singles = [word[0] for word in bad_words if len(word) == 1]
        self._usual = ~_bits(size, singles)
        if params.allowed_token_ids:
            self._usual &= _bits(size, params.allowed_token_ids)
        self._has_usual_limit = bool(singles or params.allowed_token_ids)
        self._early = self._usual & ~_bits(size, stop_ids)  # until `min_tokens`

        self._longer_words: dict[int, list[list[int]]] = {}  # by their last token but one
        for word in bad_words:
            if len(word) > 1:
                self._longer_words.setdefault(word[-2], []).append(list(word))
        self._longest_word = max(map(len, bad_words), default=0)

    @property
    def reads_tokens(self) -> bool:
        """Whether a mask depends on which tokens came before, and not only on how many."""
        return bool(self.grammar or self._longer_words)

    def with_grammar(self, grammar: Grammar) -> "Masks":
        """Returns one reply's masks, which share all but the grammar with these."""
        own = copy.copy(self)
        own.grammar = grammar
        return own

    def after(
        self, output: list[int], recent: Sequence[int], forced: int | None = None
    ) -> bytes | None:
        """Returns the mask for the token after `output` and `recent`, or None for no limit.

        A `forced` token is the only one, unless the grammar rules it out, as inside a character.
        """
        if forced is not None:
            legal_bits = self.grammar.mask(recent).bits if self.grammar else None
            if legal_bits is None or legal_bits[forced // 8] >> forced % 8 & 1:
                return _bits(self._size, [forced]).tobytes()
        is_early = len(output) + len(recent) < self._min_tokens
        completions = self._completions(output, recent) if self._longer_words else []
        if not (output or recent):
            completions += self._never_first
        if not (self.grammar or self._has_usual_limit or is_early or completions):
            return None

        mask = self._early if is_early else self._usual
        fallback = self._usual
        if completions:
            others = ~_bits(self._size, completions)
            mask = mask & others
            fallback = fallback & others
        if self.grammar:
            legal = numpy.frombuffer(self.grammar.mask(recent).bits, numpy.uint8)
            mask = mask & legal
            if not mask.any():  # a grammar that can only end may do so before `min_tokens`
                mask = fallback & legal
        return mask.tobytes()

    def fault(self, output: list[int]) -> str | None:
        """Returns why no token may follow `output`, or None if one may."""
        mask = self.after(output, ())
        if self.grammar and (error := self.grammar.mask(()).error):
            return f"the grammar failed: {error}"
        if mask is not None and int.from_bytes(mask, "little") % (1 << self._size) == 0:
            return (
                "allowed_token_ids, bad_words, min_tokens and structured_outputs "
                "together allow no token"
            )
        return None

    def _completions(self, output: list[int], recent: Sequence[int]) -> list[int]:
        """Returns the tokens that would complete a bad word."""
        tail = [*output[-self._longest_word :], *recent]
        words = self._longer_words.get(tail[-1], ()) if tail else ()
        return [word[-1] for word in words if tail[1 - len(word) :] == word[:-1]]


def mask_bytes(size: int) -> int:
    """Returns the length of a mask over `size` tokens, which is a whole number of 32-bit words."""
    return 4 * math.ceil(size / 32)


def _bits(size: int, ids: Collection[int]) -> numpy.ndarray:
    flags = numpy.zeros(8 * mask_bytes(size), dtype=bool)
    flags[[token for token in ids if token < size]] = True
    return numpy.packbits(flags, bitorder="little")
