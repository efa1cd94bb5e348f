"""Compares real models with the first of them. They take turns at the standard workloads."""

import argparse

from bench.cpu.layers import compare
from microengine import Engine
from microengine.bench.workloads import WORKLOADS

MODELS = [
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "ibm-granite/granite-4.0-350m",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["single", "prefill"])
    arguments = parser.parse_args()

    engines = {
        name: Engine(name, device="cpu", speculation="off", max_model_len=4096)
        for name in arguments.models
    }
    for workload in arguments.workloads:
        compare(engines, workload, arguments.repeats)


if __name__ == "__main__":
    main()
