"""Says which tokens a sequence may draw next, as a bit for each token."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import numpy

from .params import SamplingParams

if TYPE_CHECKING:
    from .grammar import Grammar


class Masks:
    """One sequence's limits: allowed ids, bad words, `min_tokens` and a grammar."""

    @classmethod
    def of(
        cls,
        params: SamplingParams,
        size: int,
        stop_ids: frozenset[int],
        bad_words: Collection[Sequence[int]] = (),
        grammar: "Grammar | None" = None,
    ) -> "Masks | None":
        """Returns None when all `size` tokens are always allowed.

        Each of `bad_words` is a run of ids that may not be completed.
        """
        if params.allowed_token_ids or (params.min_tokens and stop_ids) or bad_words or grammar:
            return cls(params, size, stop_ids, bad_words, grammar)
        return None

    def __init__(
        self,
        params: SamplingParams,
        size: int,
        stop_ids: frozenset[int],
        bad_words: Collection[Sequence[int]],
        grammar: "Grammar | None",
    ) -> None:
        self._size = size
        self._min_tokens = params.min_tokens
        self._stop_ids = stop_ids
        self._grammar = grammar
        self._allowed = frozenset(params.allowed_token_ids or ())  # empty allows all
        self._banned = frozenset(word[0] for word in bad_words if len(word) == 1)
        self._banned_after: dict[tuple[int, ...], set[int]] = {}
        for *lead, last in bad_words:
            if lead:
                self._banned_after.setdefault(tuple(lead), set()).add(last)
        self._longest_lead = max(map(len, self._banned_after), default=0)
        # Whether a mask depends on which tokens came before, and not only on how many.
        self.reads_tokens = bool(grammar or self._banned_after)

    def record(self, token: int) -> None:
        if self._grammar is not None:
            self._grammar.record(token)

    def after(self, output: list[int], recent: Sequence[int]) -> bytes | None:
        """Returns the mask for the token after `output` and `recent`, or None for no limit."""
        banned = self._banned
        if self._banned_after:
            tail = (*output[-self._longest_lead :], *recent)
            endings = (self._banned_after.get(tail[start:], ()) for start in range(len(tail)))
            banned = banned.union(*endings)
        strictest = banned
        if len(output) + len(recent) < self._min_tokens:
            strictest = banned | self._stop_ids

        if self._grammar is None:
            if self._allowed or strictest:
                return _mask(self._size, self._allowed, strictest)
            return None

        legal = numpy.frombuffer(self._grammar.mask(recent), numpy.uint8)
        for ids in (strictest, banned):  # a grammar that can only end may do so before `min_tokens`
            mask = legal & numpy.frombuffer(_mask(self._size, self._allowed, ids), numpy.uint8)
            if mask.any():
                break
        return mask.tobytes()

    def fault(self, output: list[int]) -> str | None:
        """Returns why no token may follow `output`, or None if one may."""
        mask = self.after(output, ())
        if self._grammar is not None and self._grammar.error():
            return f"the grammar failed: {self._grammar.error()}"
        if mask is not None and int.from_bytes(mask, "little") % (1 << self._size) == 0:
            return (
                "allowed_token_ids, bad_words, min_tokens and structured_outputs "
                "together allow no token"
            )
        return None


def mask_bytes(size: int) -> int:
    """Returns the length of a mask over `size` tokens, which is a whole number of 32-bit words."""
    return 4 * math.ceil(size / 32)


@functools.lru_cache(maxsize=256)
def _mask(size: int, allowed: frozenset[int], banned: frozenset[int]) -> bytes:
    kept = ~_bits(size, banned)
    if allowed:
        kept &= _bits(size, allowed)
    return kept.tobytes()


def _bits(size: int, ids: Collection[int]) -> numpy.ndarray:
    flags = numpy.zeros(8 * mask_bytes(size), dtype=bool)
    flags[[token for token in ids if token < size]] = True
    return numpy.packbits(flags, bitorder="little")
