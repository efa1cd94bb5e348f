"""Predicts how long a step will take, from the engine's own past steps."""

import operator
from typing import NamedTuple

import numpy

from .plan import Plan
from .sequence import Sequence

_REFIT_EVERY = 32  # steps
# The penalty on each term's weight. Time that the records cannot pin on one term goes to the
# constant. Were it blamed on the number of rows, drafts would look dear, and the steps that
# would correct this would never run.
_RIDGE = numpy.diag([1e-6, 1e-4, 1e-4, 3e-3, 3e-3, 1e-4, 1e-4])


class Shape(NamedTuple):
    """The sizes that a step's time depends on."""

    tokens: int = 0
    outputs: int = 0  # rows of logits
    keys: int = 0  # read from the cache
    pairs: int = 0  # of a query and a key

    @classmethod
    def of(cls, plan: Plan[Sequence]) -> "Shape":
        tokens = outputs = keys = pairs = 0
        for span in plan:
            count = span.end - span.start
            tokens += count
            keys += span.end
            if count == 1 and span.end == span.length:  # the usual case, made quick
                outputs += 1
                pairs += span.end
            else:
                outputs += span.samples + len(span.scored) + len(span.drafts)
                pairs += count * (span.start + span.end + 1) // 2
        return cls(tokens, outputs, keys, pairs)

    @classmethod
    def of_decodes(cls, rows: int, keys: int) -> "Shape":
        return cls(tokens=rows, outputs=rows, keys=keys, pairs=keys)

    def with_chunk(self, start: int, count: int) -> "Shape":
        """Returns the shape with `count` more tokens of a prompt, from position `start`."""
        return Shape(
            tokens=self.tokens + count,
            outputs=self.outputs + 1,
            keys=self.keys + start + count,
            pairs=self.pairs + count * (2 * start + count + 1) // 2,
        )

    def with_drafts(self, count: int, pairs: int) -> "Shape":
        """Returns the shape with `count` drafts, which add `pairs` to attention's work."""
        return Shape(self.tokens + count, self.outputs + count, self.keys, self.pairs + pairs)

    def terms(self) -> tuple[int, ...]:
        """Returns the terms of the linear fit. The first is the constant."""
        # The first few tokens are nearly free, while the step still waits for the weights.
        return 1, max(self.tokens - 4, 0), max(self.tokens - 16, 0), *self


class CostModel:
    """A linear fit with no negative weight, times a factor for the machine's present speed.

    Steps of like size are averaged into one record, so that a long run of decodes does not crowd
    out what prefills showed.
    """

    def __init__(self) -> None:
        self.most_tokens = 0  # in any step so far; beyond it, a prediction is a guess
        self._records: dict[tuple[int, int], list[float]] = {}  # the terms, and then the seconds
        self._weights = [0.0] * len(Shape().terms())
        self._factor = 1.0
        self._steps_to_refit = 0

    def observe(self, shape: Shape, seconds: float) -> None:
        """Learns from a step that has run."""
        if seconds <= 0:
            return
        self.most_tokens = max(self.most_tokens, shape.tokens)
        size = (shape.tokens.bit_length(), shape.pairs.bit_length())
        record = [*shape.terms(), seconds]
        if size in self._records:
            pairs = zip(self._records[size], record, strict=True)
            record = [0.8 * old + 0.2 * new for old, new in pairs]
            self._steps_to_refit -= 1
        else:
            self._steps_to_refit = 0
        self._records[size] = record
        if self._steps_to_refit <= 0:
            self._fit()
        ratio = seconds / self.seconds(shape)
        self._factor *= min(max(ratio, 0.5), 2) ** 0.25  # one stall must not count for much

    def seconds(self, shape: Shape) -> float:
        """Returns the predicted time of a step, or 0 until one has been observed."""
        total: float = sum(map(operator.mul, self._weights, shape.terms()))
        return total * self._factor

    def _fit(self) -> None:
        records = numpy.array(list(self._records.values()))
        seconds = records[:, -1:]
        # Errors are relative, which also bounds the pull of a slow outlier.
        terms = records[:, :-1] / seconds
        scales = numpy.linalg.norm(terms, axis=0).clip(min=1e-30)
        terms /= scales
        gram = terms.T @ terms + _RIDGE
        target = terms.sum(axis=0)

        # Drop the term with the most negative weight, until no weight is negative.
        used = list(range(len(scales)))
        while True:
            solution = numpy.linalg.solve(gram[numpy.ix_(used, used)], target[used])
            if solution.min() >= 0:
                break
            del used[solution.argmin()]

        weights = numpy.zeros(len(scales))
        weights[used] = solution / scales[used]
        weights[0] = max(weights[0], seconds.min() / 100)  # or noise could make a step look free
        self._weights = weights.tolist()
        self._steps_to_refit = _REFIT_EVERY
