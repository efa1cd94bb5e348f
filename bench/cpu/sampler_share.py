"""Measures the sampler's share of the `batch` workload, and how its cost grows with the history."""

import contextlib
import statistics
import time
from collections.abc import Callable
from unittest import mock

from bench.support.prose import PROSE
from microengine import Engine
from microengine.bench.sampler_case import SamplerCase, seconds_per_call
from microengine.bench.throughput import tokens_per_second
from microengine.bench.workloads import WORKLOADS
from microengine.core.sampling.sampler import PendingSamples, Sampler
from microengine.core.sampling.state import SamplingState

# Together these are all the sampling that a step does.
SAMPLING_METHODS = [
    (Sampler, "prepare"),
    (Sampler, "sample"),
    (PendingSamples, "wait"),
    (SamplingState, "record"),
]
SHORT_HISTORY = 100
LONG_HISTORY = 8000
CHARACTERS = 60_000  # more than enough for the long history
PAIRS = 15


class Stopwatch:
    """Adds up the time that is spent in some methods."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def watching(self, owner: type, name: str) -> contextlib.AbstractContextManager[object]:
        """Returns a context in which the calls of a class's method are timed."""
        method = getattr(owner, name)
        # Unlike a mock, a function is bound to the instance and adds next to no time.
        return mock.patch.object(owner, name, lambda *arguments: self._time(method, *arguments))

    def _time(self, method: Callable[..., object], *arguments: object) -> object:
        started = time.perf_counter()
        result = method(*arguments)
        self.seconds += time.perf_counter() - started
        return result


def share_of_batch(engine: Engine, repeat: int) -> float:
    """Runs the `batch` workload, and returns the share of its time that went on sampling."""
    workload = WORKLOADS["batch"]
    stopwatch = Stopwatch()
    with contextlib.ExitStack() as stack:
        for owner, name in SAMPLING_METHODS:
            stack.enter_context(stopwatch.watching(owner, name))
        seconds = workload.tokens / tokens_per_second(engine, workload, repeat)
    return stopwatch.seconds / seconds


def report_history_cost(engine: Engine, rows: int) -> None:
    """Prints the cost of a step with a long history, as a multiple of one with a short history."""
    ids = engine.internals.inputs.tokenizer.encode(PROSE[:CHARACTERS])
    short = SamplerCase("peaked", rows, engine.vocab_size, ids[:SHORT_HISTORY])
    long = SamplerCase("peaked", rows, engine.vocab_size, ids[:LONG_HISTORY])

    ratio = statistics.median(
        seconds_per_call(long.sampler) / seconds_per_call(short.sampler) for _ in range(PAIRS)
    )
    distinct = len(set(ids[:LONG_HISTORY]))
    print(
        f"{rows} rows: a step at {LONG_HISTORY:,} tokens ({distinct} distinct) "
        f"costs {ratio:.2f}x one at {SHORT_HISTORY}"
    )


def main() -> None:
    engine = Engine(speculation="off")
    share_of_batch(engine, repeat=0)  # to warm up
    shares = [share_of_batch(engine, repeat) for repeat in (1, 2, 3)]
    print(f"sampling takes {statistics.median(shares):.1%} of the batch workload")

    for rows in (1, 32):
        report_history_cost(engine, rows)


if __name__ == "__main__":
    main()
