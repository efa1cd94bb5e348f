"""What run.py asks of a measuring process, and how that process answers.

This module imports nothing of the engine, so it loads beside any commit.
"""

import json
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import msgspec

_MAX_RUNS = 30
_WARM_UP_SHARE = 16  # a warm-up's outputs are this many times shorter

# The names of the figures that count requests, and are not times.
OTHER_LOGPROBS = "requests with other logprobs in a batch"
OTHER_TOKENS = "requests with other tokens in a batch"


class Requests(msgspec.Struct, frozen=True):
    """Requests with random prompts, which are all sent at once."""

    prompt_lengths: list[int]
    output_lengths: list[int]
    sampling: dict[str, Any]  # keywords of `SamplingParams`

    def prompts(self, vocab_size: int, repeat: int) -> list[list[int]]:
        """Returns the prompts. They are new for each repeat, so that no cache can help."""
        rng = random.Random(f"{self.prompt_lengths} {self.output_lengths} {repeat}")
        return [rng.choices(range(vocab_size), k=length) for length in self.prompt_lengths]

    def options(self) -> list[dict[str, Any]]:
        """Returns each request's sampling options, which fix its output length."""
        return [
            {"max_tokens": length, "ignore_eos": True, **self.sampling}
            for length in self.output_lengths
        ]


class TimedWorkload(msgspec.Struct, frozen=True):
    """Requests that are sent again and again, for as long as their budget allows."""

    requests: Requests
    budget_seconds: float

    def median_seconds(self, run: Callable[[Requests, int], float]) -> float:
        """Warms up, and runs at least once. `run` takes requests and a repeat, and times them."""
        shortened = [max(1, length // _WARM_UP_SHARE) for length in self.requests.output_lengths]
        run(msgspec.structs.replace(self.requests, output_lengths=shortened), 0)

        deadline = time.monotonic() + self.budget_seconds
        times = [run(self.requests, 1)]
        while len(times) < _MAX_RUNS and time.monotonic() + times[-1] < deadline:
            times.append(run(self.requests, len(times) + 1))
        return statistics.median(times)


class SamplerCase(msgspec.Struct, frozen=True):
    """One call of the sampler on random logits."""

    num_rows: int
    sampling: dict[str, Any]


class Job(msgspec.Struct, frozen=True):
    """All that one process measures, on one model. Each key is the name of a figure."""

    folder: str
    has_weights: bool  # or else they are sampled in the device's memory
    vocab_size: int
    device: str
    engine_options: dict[str, Any]
    workloads: dict[str, TimedWorkload]
    seeded: Requests  # to compare alone and batched
    sampler_cases: dict[str, SamplerCase]


def report(name: str, value: float) -> None:
    """Prints a figure at once, so that it survives if the process runs out of time."""
    print(json.dumps({name: value}), flush=True)


def read_reports(output: str) -> dict[str, float]:
    """Returns the figures that a process reported."""
    figures: dict[str, float] = {}
    for line in output.splitlines():
        if line.startswith('{"'):  # libraries print there too
            figures |= json.loads(line)
    return figures
