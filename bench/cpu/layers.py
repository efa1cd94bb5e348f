"""Compares a mixture of experts and a hybrid with a dense model that reads as many bytes a token.

All three have random bfloat16 weights, and take turns at the standard workloads on the CPU.
"""

import argparse
import statistics
import tempfile

from bench.support.layer_shapes import DENSE, HYBRID, MIXTURE
from bench.support.random_model import Shape, save_without_weights, weights_in_memory
from bench.support.weight_counts import WeightCounts
from microengine import Engine
from microengine.bench.throughput import tokens_per_second
from microengine.bench.workloads import WORKLOADS

SHAPES = {"dense": DENSE, "mixture": MIXTURE, "hybrid": HYBRID}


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
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["single", "prefill"])
    arguments = parser.parse_args()

    engines = {}
    for name, shape in SHAPES.items():
        engines[name] = start(shape)
        weights = WeightCounts.of(shape)
        print(f"{name}: a token reads {2 * (weights.in_layers + weights.output) / 1e6:.0f} MB")

    for workload in arguments.workloads:
        compare(engines, workload, arguments.repeats)


if __name__ == "__main__":
    main()
