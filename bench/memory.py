"""Measures the peak memory of loading a model and running the `single` workload, on Linux."""

import argparse
import re
from pathlib import Path

from microengine import Engine
from microengine.bench.throughput import tokens_per_second
from microengine.bench.workloads import WORKLOADS
from microengine.config import DEFAULT_MODEL
from microengine.weights.hub import ModelFiles

RESIDENT_NOW = "VmRSS"
RESIDENT_PEAK = "VmHWM"


def megabytes(field: str) -> float:
    """Returns one of the sizes that the kernel reports for this process."""
    match = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--quantization", choices=["int8"])
    arguments = parser.parse_args()

    libraries = megabytes(RESIDENT_NOW)
    weight_files = ModelFiles(arguments.model, None).fetch_weights()
    checkpoint = sum(path.stat().st_size for path in weight_files) / 1e6

    engine = Engine(arguments.model, speculation="off", quantization=arguments.quantization)
    tokens_per_second(engine, WORKLOADS["single"], repeat=0)
    peak = megabytes(RESIDENT_PEAK)

    print(f"libraries {libraries:.0f} MB, checkpoint {checkpoint:.0f} MB, peak {peak:.0f} MB")
    print(f"the peak is the libraries plus {(peak - libraries) / checkpoint:.2f}x the checkpoint")


if __name__ == "__main__":
    main()
