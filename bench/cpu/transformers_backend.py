"""Runs the `batch` workload on a model that takes the transformers backend.

Beside it run transformers' two ways of batching.
"""

import argparse
import statistics
import time

import torch
import transformers

from bench.peers.transformers_batching import Batching, continuous_batching, padded_batch
from microengine import Engine
from microengine.bench.throughput import tokens_per_second
from microengine.bench.workloads import WORKLOADS

WORKLOAD = WORKLOADS["batch"]
BATCHINGS: dict[str, Batching] = {
    "padded_batch": padded_batch,
    "continuous_batching": continuous_batching,
}


def transformers_speed(model_name: str, batching: Batching, vocab_size: int, repeat: int) -> float:
    """Returns the tokens/s of a freshly loaded model under one way of batching."""
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    prompts = WORKLOAD.prompts(vocab_size, repeat)

    started = time.perf_counter()
    batching(model, prompts, WORKLOAD.output_lengths, WORKLOAD.sampling)
    return WORKLOAD.tokens / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="gpt2")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    engine = Engine(arguments.model)
    tokens_per_second(engine, WORKLOAD, repeat=0)  # to warm up

    speeds: dict[str, list[float]] = {name: [] for name in ["microengine", *BATCHINGS]}
    for repeat in range(1, 1 + arguments.repeats):
        speeds["microengine"].append(tokens_per_second(engine, WORKLOAD, repeat))
        for name, batching in BATCHINGS.items():
            speed = transformers_speed(arguments.model, batching, engine.vocab_size, repeat)
            speeds[name].append(speed)

    medians = {name: statistics.median(runs) for name, runs in speeds.items()}
    best_of_transformers = max(medians[name] for name in BATCHINGS)
    print(", ".join(f"{name} {speed:.0f}" for name, speed in medians.items()), "tokens/s")
    print(f"{medians['microengine'] / best_of_transformers:.1f}x transformers' best")


if __name__ == "__main__":
    main()
