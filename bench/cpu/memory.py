"""Measures the time and the peak memory of loading a model and running `single`, on Linux."""

import argparse
import re
import tempfile
import time
from pathlib import Path

from bench.support.random_model import TOY, save_without_weights, weights_in_memory
from microengine import Engine
from microengine.bench.throughput import tokens_per_second
from microengine.bench.workloads import WORKLOADS
from microengine.config import DEFAULT_MODEL
from microengine.models.find import find_files

RESIDENT_PEAK = "VmHWM"


def peak_megabytes() -> float:
    match = re.search(rf"{RESIDENT_PEAK}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--quantization", choices=["int8", "int4"])
    arguments = parser.parse_args()

    # A tiny model goes first, to show what the libraries and the engine take by themselves.
    with tempfile.TemporaryDirectory() as folder, weights_in_memory("cpu"):
        save_without_weights(folder, TOY)
        with Engine(folder, speculation="off") as engine:
            tokens_per_second(engine, WORKLOADS["single"], repeat=0)
    base = peak_megabytes()

    started = time.perf_counter()
    engine = Engine(arguments.model, speculation="off", quantization=arguments.quantization)
    print(f"it loads in {time.perf_counter() - started:.1f} s")
    tokens_per_second(engine, WORKLOADS["single"], repeat=0)
    peak = peak_megabytes()

    files = find_files(arguments.model).fetch_weights()
    stored = sum(path.stat().st_size for path in files) / 1e6
    print(f"a tiny model {base:.0f} MB, the files {stored:.0f} MB, the peak {peak:.0f} MB")
    print(f"the peak is the tiny model's plus {(peak - base) / stored:.2f}x the files")


if __name__ == "__main__":
    main()
