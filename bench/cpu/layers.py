"""Compares each kind of layer with a dense model that reads as many bytes for a token.

Both have random bfloat16 weights, and take turns at the standard workloads on the CPU.
"""

import argparse
import re
import statistics
import tempfile

import torch
import transformers

from bench.support.layer_shapes import DENSE, SHAPES
from bench.support.random_model import Shape, config_of, save_without_weights, weights_in_memory
from microengine import Engine
from microengine.bench.throughput import tokens_per_second
from microengine.bench.workloads import WORKLOADS


def weights_read(shape: Shape) -> float:
    """Counts a token's weights. It reads one row of an embedding, and only its own experts."""
    config = config_of(shape)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    total = float(config.vocab_size * config.hidden_size)  # the output layer
    for name, weight in model.named_parameters():
        if ".experts." in name:
            total += weight[0].numel() * config.num_experts_per_tok
        elif not re.search("embed|lm_head", name):
            total += weight.numel()
    return total


def dense_like(shape: Shape) -> Shape:
    per_channel = 3 * DENSE["hidden_size"] * DENSE["num_hidden_layers"]
    more = round((weights_read(shape) - weights_read(DENSE)) / per_channel / 32) * 32
    return DENSE | {"intermediate_size": DENSE["intermediate_size"] + more}


def start(shape: Shape) -> Engine:
    with tempfile.TemporaryDirectory() as folder, weights_in_memory("cpu"):
        save_without_weights(folder, shape)
        return Engine(folder, device="cpu", speculation="off", max_num_seqs=32)


def compare(engines: dict[str, Engine], workload: str, repeats: int) -> None:
    """Has the engines take turns, and prints each one's speed against the first's."""
    speeds: dict[str, list[float]] = {name: [] for name in engines}
    for repeat in range(1 + repeats):
        for name, engine in engines.items():
            speeds[name].append(tokens_per_second(engine, WORKLOADS[workload], repeat))
    first = next(iter(engines))
    for name, (_, *own) in speeds.items():  # the first run only warms up
        ratios = [ours / theirs for ours, theirs in zip(own, speeds[first][1:], strict=True)]
        print(
            f"{workload}, {name}: {statistics.median(own):.1f} tokens/s, "
            f"{statistics.median(ratios):.2f} of {first} ({min(ratios):.2f} to {max(ratios):.2f})"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["single", "prefill"])
    arguments = parser.parse_args()

    for name in arguments.shapes:
        print(f"{name}: a token reads {2 * weights_read(SHAPES[name]) / 1e6:.0f} MB", flush=True)
        with start(dense_like(SHAPES[name])) as dense, start(SHAPES[name]) as other:
            for workload in arguments.workloads:
                compare({"dense": dense, name: other}, workload, arguments.repeats)


if __name__ == "__main__":
    main()
