"""Predicts how long a step takes, from the engine's own past steps."""

import operator
from typing import NamedTuple

import numpy

from .plan import Plan
from .sequence import Sequence

_REFIT_EVERY = 32  # steps
# For each term. Time that the samples cannot pin on one goes to the constant: were it blamed on the
# number of rows, drafts would look dear, and the steps that would correct this would never run.
_RIDGE = numpy.diag([1e-6, 1e-4, 1e-4, 3e-3, 3e-3, 1e-4, 1e-4])


class Shape(NamedTuple):
    """What a step's time depends on."""

    tokens: int = 0
    outputs: int = 0  # rows of logits
    keys: int = 0  # read from the cache
    pairs: int = 0  # of a query and a key

    @classmethod
    def of(cls, plan: Plan[Sequence]) -> "Shape":
        tokens = outputs = keys = pairs = 0
        for _, start, end, length, _, scored, drafts in plan:
            tokens += end - start
            outputs += (end >= length) + len(scored) + len(drafts)
            keys += end
            pairs += (end - start) * (start + end + 1)
        return cls(tokens, outputs, keys, pairs // 2)

    def with_chunk(self, start: int, count: int) -> "Shape":
        pairs = count * (2 * start + count + 1) // 2
        return Shape(
            self.tokens + count, self.outputs + 1, self.keys + start + count, self.pairs + pairs
        )

    def terms(self) -> tuple[int, ...]:
        # The first few tokens are nearly free, while the step still waits for the weights.
        return 1, max(self.tokens - 4, 0), max(self.tokens - 16, 0), *self


class CostModel:
    """A linear fit with no negative term, times a factor that follows the machine's speed of the moment.

    Steps of like size are averaged into one sample, so a long run of decodes does not crowd out what prefills showed.
    """

    def __init__(self) -> None:
        self.most_tokens = 0  # in any step so far; beyond it, a prediction is a guess
        self._samples: dict[tuple[int, ...], list[float]] = {}
        self._weights = [0.0] * len(Shape().terms())
        self._factor = 1.0
        self._steps_to_refit = 0

    def observe(self, shape: Shape, seconds: float) -> None:
        if seconds <= 0:
            return
        self.most_tokens = max(self.most_tokens, shape.tokens)
        size, sample = (
            (shape.tokens.bit_length(), shape.pairs.bit_length()),
            [*shape.terms(), seconds],
        )
        if old := self._samples.get(size):
            sample = [0.8 * before + 0.2 * now for before, now in zip(old, sample, strict=True)]
        self._samples[size] = sample
        self._steps_to_refit = self._steps_to_refit - 1 if old else 0
        if self._steps_to_refit <= 0:
            self._fit()
        ratio = seconds / self.seconds(shape)
        self._factor *= min(max(ratio, 0.5), 2) ** 0.25  # one stall must not count for much

    def seconds(self, shape: Shape) -> float:
        """0 until a step has been observed."""
        total: float = sum(map(operator.mul, self._weights, shape.terms()))
        return total * self._factor

    def _fit(self) -> None:
        samples = numpy.array(list(self._samples.values()))
        terms = (
            samples[:, :-1] / samples[:, -1:]
        )  # relative errors, which also bounds the pull of a slow outlier
        scales = numpy.linalg.norm(terms, axis=0).clip(min=1e-30)
        terms /= scales
        gram, target = terms.T @ terms + _RIDGE, terms.sum(axis=0)
        used = list(range(len(scales)))
        while (solution := numpy.linalg.solve(gram[numpy.ix_(used, used)], target[used])).min() < 0:
            del used[solution.argmin()]
        weights = numpy.zeros(len(scales))
        weights[used] = solution / scales[used]
        weights[0] = max(
            weights[0], samples[:, -1].min() / 100
        )  # or noise could make some step look free
        self._weights, self._steps_to_refit = weights.tolist(), _REFIT_EVERY
