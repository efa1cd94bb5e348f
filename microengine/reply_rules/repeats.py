"""Finds the tokens that would extend a repeat, for the DRY penalty and `no_repeat_ngram_size`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy
from numpy import ndarray

from ..core.sampling.params import SamplingParams
from .breakers import Breakers

_LARGEST = float(numpy.finfo(numpy.float32).max)


class Repeats(NamedTuple):
    """A text's tokens, and how many of them up to each position repeat its ending."""

    tokens: ndarray
    lengths: ndarray  # for every position but the last
    breaker: range  # the positions of the latest sequence breaker

    @classmethod
    def of(cls, prompt: Sequence[int], breakers: Breakers | None) -> "Repeats":
        lengths = numpy.array(_common_endings(prompt), numpy.int32)
        breaker = breakers.latest(prompt) if breakers else range(0)
        return cls(numpy.array(prompt, numpy.int32), lengths, breaker)

    def after(self, token: int, breakers: Breakers | None) -> "Repeats":
        lengths = numpy.ones_like(self.tokens)
        lengths[1:] += self.lengths
        lengths *= self.tokens == token
        tokens = numpy.append(self.tokens, numpy.int32(token))
        breaker = self.breaker
        if breakers and (found := breakers.ending_at(tokens, len(tokens))):
            breaker = found if found.start >= breaker.start else breaker
        return Repeats(tokens, lengths, breaker)

    def dry_penalties(self, params: SamplingParams, breakers: Breakers) -> tuple[ndarray, ndarray]:
        """Returns distinct tokens and their penalties, as llama.cpp defines them."""
        size = len(self.tokens)
        start = max(0, size - params.dry_penalty_last_n) if params.dry_penalty_last_n >= 0 else 0
        longest = size - self.breaker.stop if self.breaker.start >= start else size
        ends = start + numpy.flatnonzero(self.lengths[start:] >= params.dry_allowed_length)
        lengths = numpy.minimum(numpy.minimum(self.lengths[ends], ends + 1 - start), longest)
        following = self.tokens[ends + 1]
        counts = (lengths >= params.dry_allowed_length) & ~breakers.is_whole[following]

        # In this order, a token's longest repeat comes last.
        keys = numpy.sort((following.astype(numpy.int64) << 32 | lengths)[counts])
        keys = keys[numpy.diff(keys >> 32, append=-1) != 0]
        exponents = (keys & 0xFFFFFFFF) - params.dry_allowed_length
        if params.dry_base > 1:
            exponents = exponents.clip(max=int(math.log(_LARGEST) / math.log(params.dry_base)))
        # Products have the same bits on every machine, and a library's powers need not.
        factors = numpy.full(1 + exponents.max(initial=0), params.dry_base)
        factors[0] = params.dry_multiplier
        return keys >> 32, factors.cumprod()[exponents].clip(max=_LARGEST)

    def completing(self, ngram_size: int) -> ndarray:
        """Returns the distinct tokens that would complete an n-gram which the text has."""
        if ngram_size == 1:
            return numpy.unique(self.tokens)
        return numpy.unique(self.tokens[1:][self.lengths >= ngram_size - 1])


def _common_endings(tokens: Sequence[int]) -> list[int]:
    """Returns `Repeats.lengths`, by the Z algorithm on the reversed text, in linear time."""
    text = tokens[::-1]
    lengths = [0] * len(text)
    left = right = 0  # of the match that reaches furthest
    for start in range(1, len(text)):
        length = max(0, min(right - start, lengths[start - left]))
        while start + length < len(text) and text[length] == text[start + length]:
            length += 1
        lengths[start] = length
        if start + length > right:
            left, right = start, start + length
    return lengths[:0:-1]
