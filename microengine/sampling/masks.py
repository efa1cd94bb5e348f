"""Which tokens a sequence may draw next, as a bit for each token."""

import functools
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Optional

import numpy

from .params import SamplingParams

if TYPE_CHECKING:
    from .grammar import Grammar


def _bits(size: int, ids: Collection[int]) -> numpy.ndarray:
    flags = numpy.zeros(-(-size // 32) * 32, dtype=bool)
    flags[[token for token in ids if token < size]] = True
    return numpy.packbits(flags, bitorder="little")


@functools.lru_cache(maxsize=256)
def _mask(size: int, allowed: frozenset[int] | None, banned: frozenset[int]) -> bytes:
    kept = ~_bits(size, banned)
    return (kept if allowed is None else kept & _bits(size, allowed)).tobytes()


class Masks:
    @classmethod
    def of(
        cls,
        params: SamplingParams,
        size: int,
        stop_ids: frozenset[int],
        bad_words: Collection[Sequence[int]] = (),
        grammar: Optional["Grammar"] = None,
    ) -> Optional["Masks"]:
        """None when every token is always allowed. Each of `bad_words` is a run of ids that may not be completed."""
        if params.allowed_token_ids or (params.min_tokens and stop_ids) or bad_words or grammar:
            return cls(params, size, stop_ids, bad_words, grammar)
        return None

    def __init__(
        self,
        params: SamplingParams,
        size: int,
        stop_ids: frozenset[int],
        bad_words: Collection[Sequence[int]],
        grammar: Optional["Grammar"],
    ) -> None:
        self._size, self._min_tokens, self._grammar = size, params.min_tokens, grammar
        self._allowed = frozenset(params.allowed_token_ids) if params.allowed_token_ids else None
        self._banned = frozenset(word[0] for word in bad_words if len(word) == 1)
        self._banned_early = self._banned | stop_ids
        self._banned_after: dict[tuple[int, ...], set[int]] = {}
        for *lead, last in bad_words:
            if lead:
                self._banned_after.setdefault(tuple(lead), set()).add(last)
        self._longest_lead = max(map(len, self._banned_after), default=0)
        self.reads_tokens = bool(grammar or self._banned_after)

    def record(self, token: int) -> None:
        if self._grammar is not None:
            self._grammar.record(token)

    def after(self, output: list[int], recent: Sequence[int]) -> bytes | None:
        """The mask for the token that follows the recorded `output` and then `recent`, or None for no limit."""
        banned = self._banned
        if self._banned_after:
            tail = (*output[-self._longest_lead :], *recent)
            banned = banned.union(
                *(self._banned_after.get(tail[start:], ()) for start in range(len(tail)))
            )
        early = len(output) + len(recent) < self._min_tokens
        strictest = banned | self._banned_early if early else banned
        if self._grammar is None:
            return (
                _mask(self._size, self._allowed, strictest) if self._allowed or strictest else None
            )

        legal = numpy.frombuffer(self._grammar.mask(recent), numpy.uint8)
        for ids in (strictest, banned):  # a grammar that can only end may do so before `min_tokens`
            mask = legal & numpy.frombuffer(_mask(self._size, self._allowed, ids), numpy.uint8)
            if mask.any():
                break
        return mask.tobytes()

    def fault(self, output: list[int]) -> str | None:
        """Why nothing may follow `output`, if so."""
        mask = self.after(output, ())
        if self._grammar is not None and (error := self._grammar.error()):
            return f"the grammar failed: {error}"
        if mask is not None and not int.from_bytes(mask, "little") % (1 << self._size):
            return "allowed_token_ids, bad_words, min_tokens and structured_outputs together allow no token"
        return None
