"""Times a long prompt's first token after a restart, and the cost of a disk cache that misses."""

import argparse
import random
import statistics
import tempfile
import time

from bench.cpu.layers import compare
from microengine import Engine, SamplingParams
from microengine.bench.workloads import WORKLOADS
from microengine.config import DEFAULT_MODEL

PROMPT_TOKENS = 4096


def first_token_seconds(model: str, folder: str, prompt: list[int]) -> float:
    with Engine(model, prefix_cache_dir=folder) as engine:
        started = time.perf_counter()
        engine.generate([prompt], SamplingParams(max_tokens=1))
        return time.perf_counter() - started


def restart(model: str, repeats: int) -> None:
    """The files are still in the page cache."""
    prompt = random.Random(0).choices(range(100, 1000), k=PROMPT_TOKENS)
    with tempfile.TemporaryDirectory() as folder:
        cold, *later = (first_token_seconds(model, folder, prompt) for _ in range(1 + repeats))
    warm = statistics.median(later)
    spread = f"{cold / max(later):.0f} to {cold / min(later):.0f}"
    print(f"cold {cold:.1f} s, after a restart {warm:.2f} s: {cold / warm:.0f}x ({spread})")


def misses(model: str, repeats: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        without = Engine(model, speculation="off")
        with Engine(model, speculation="off", prefix_cache_dir=folder) as caching:
            for workload in WORKLOADS:
                compare({"no disk": without, "disk": caching}, workload, repeats)


def main() -> None:
    cases = {"restart": restart, "misses": misses}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    cases[arguments.case](arguments.model, arguments.repeats)


if __name__ == "__main__":
    main()
