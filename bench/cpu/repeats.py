"""Times what DRY and `no_repeat_ngram_size` add to a step, by the length of the history."""

import argparse
import itertools
import statistics
import time

from bench.support.prose import PROSE
from microengine import Engine, SamplingParams
from microengine.config import DEFAULT_MODEL

PLAIN = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
RULES = PLAIN.replace(dry_multiplier=0.8, no_repeat_ngram_size=4)


def step_seconds(engine: Engine, prompt: list[int], params: SamplingParams) -> float:
    times = [time.perf_counter() for _ in engine.stream(prompt, params)]
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--lengths", type=int, nargs="+", default=[2000, 8000])
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()

    engine = Engine(arguments.model, speculation="off")
    prose = engine.internals.inputs.tokenizer.encode(PROSE[:99_000])
    for name, tokens in {"prose": prose, "a loop": prose[:3] * len(prose)}.items():
        for length in arguments.lengths:
            prompt = tokens[:length]
            ratios = [
                step_seconds(engine, prompt, RULES) / step_seconds(engine, prompt, PLAIN)
                for _ in range(arguments.repeats)
            ]
            print(f"{name}, {length} tokens: {statistics.median(ratios) - 1:+.1%}", flush=True)


if __name__ == "__main__":
    main()
