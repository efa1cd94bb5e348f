"""Runs the `batch` workload on a model that takes the adapter, beside transformers' two ways of batching."""

import argparse
import statistics
import time

import torch
import transformers

from microengine import Engine
from microengine.bench.workloads import WORKLOADS
from microengine.cli.bench import tokens_per_second
from transformers_batching import continuous_batching, padded_batch

WORKLOAD = WORKLOADS["batch"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="gpt2")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    engine = Engine(arguments.model)
    tokens_per_second(engine, WORKLOAD, repeat=0)
    runs: dict[str, list[float]] = {
        "microengine": [],
        "padded_batch": [],
        "continuous_batching": [],
    }
    for repeat in range(1, 1 + arguments.repeats):
        runs["microengine"].append(tokens_per_second(engine, WORKLOAD, repeat))
        for way in (padded_batch, continuous_batching):
            model = transformers.AutoModelForCausalLM.from_pretrained(
                arguments.model, dtype=torch.float32
            )
            started = time.perf_counter()
            way(
                model,
                WORKLOAD.prompts(engine.vocab_size, repeat),
                [n for _, n in WORKLOAD.lengths],
                WORKLOAD.sampling,
            )
            runs[way.__name__].append(WORKLOAD.tokens / (time.perf_counter() - started))
    ours, *theirs = medians = [statistics.median(speeds) for speeds in runs.values()]
    print(
        ", ".join(f"{name} {speed:.0f}" for name, speed in zip(runs, medians, strict=True)),
        "tokens/s",
    )
    print(f"{ours / max(theirs):.1f}x transformers' best")


if __name__ == "__main__":
    main()
