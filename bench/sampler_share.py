"""Measures the sampler's share of the `batch` workload, and how a step's cost grows with the history."""

import statistics
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

from microengine import Engine
from microengine.bench.sampler_case import SamplerCase, seconds_per_call
from microengine.bench.workloads import WORKLOADS
from microengine.cli.bench import tokens_per_second
from microengine.sampling.sampler import Sampler, Samples
from microengine.sampling.state import SamplingState


def share_of_batch(engine: Engine, repeat: int) -> float:
    spent = 0.0

    def timed(owner: type, name: str) -> Any:
        function: Callable[..., object] = getattr(owner, name)

        def wrapper(*arguments: object) -> object:
            nonlocal spent
            started = time.perf_counter()
            result = function(*arguments)
            spent += time.perf_counter() - started
            return result

        return mock.patch.object(owner, name, wrapper)

    workload = WORKLOADS["batch"]
    with (
        timed(Sampler, "prepare"),
        timed(Sampler, "__call__"),
        timed(Samples, "wait"),
        timed(SamplingState, "record"),
    ):
        speed = tokens_per_second(engine, workload, repeat)
    return spent * speed / workload.tokens


def main() -> None:
    engine = Engine(speculation="off")
    shares = [share_of_batch(engine, repeat) for repeat in range(4)][1:]
    print(f"sampling takes {statistics.median(shares):.1%} of the batch workload")

    prose = " ".join(" ".join(topics.values()).split())  # Python's reference manual
    text = engine._core.inputs.tokenizer.encode(prose[:60_000])
    for rows in (1, 32):
        short, long = (
            SamplerCase("peaked", rows, engine.vocab_size, text[:length]) for length in (100, 8000)
        )
        ratio = statistics.median(
            seconds_per_call(long.sampler) / seconds_per_call(short.sampler) for _ in range(15)
        )
        print(
            f"{rows} rows: a step at 8,000 tokens ({len(set(text[:8000]))} distinct) costs {ratio:.2f}x one at 100"
        )


if __name__ == "__main__":
    main()
