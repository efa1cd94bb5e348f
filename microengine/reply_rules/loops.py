"""Notices that a reply ends in several copies of one pattern, for `repetition_detection`."""

from typing import NamedTuple

import numpy
from numpy import ndarray

from ..core.sampling.param_types import RepetitionDetectionParams


class Loops(NamedTuple):
    """Each array has an entry for each size of pattern, from 1 up."""

    latest: ndarray  # the token that many positions before the next
    runs: ndarray  # how many of the latest tokens equal the one that many before them
    needed: ndarray  # the run that makes a loop

    @classmethod
    def of(cls, params: RepetitionDetectionParams) -> "Loops":
        sizes = numpy.arange(1, params.max_pattern_size + 1)
        needed = sizes * (params.min_count - 1)
        needed[sizes < params.min_pattern_size] = numpy.iinfo(needed.dtype).max
        return cls(numpy.full_like(sizes, -1), numpy.zeros_like(sizes), needed)

    @property
    def is_found(self) -> bool:
        return bool((self.runs >= self.needed).any())

    def after(self, token: int) -> "Loops":
        runs = (self.runs + 1) * (self.latest == token)
        return Loops(numpy.append(token, self.latest[:-1]), runs, self.needed)
