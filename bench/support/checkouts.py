"""Runs one measurement on this checkout and on another in turn, and prints the ratios.

As a script, it compares the standard workloads. Its other arguments go to `bench throughput`.
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path


@functools.cache
def bench_only() -> tempfile.TemporaryDirectory[str]:
    """Returns a folder from which another Python finds these benchmarks, and its own engine."""
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "bench").symlink_to(Path(__file__).resolve().parents[1])
    return folder


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--baseline", type=Path, help="the Python of an environment with another commit installed"
    )
    parser.add_argument("--rounds", type=int, default=5, help="runs of each checkout")


def compare(command: list[str], arguments: argparse.Namespace, unit: str) -> None:
    """`command` is Python's arguments. It must print JSON that maps names to figures or lists."""
    pythons = {"baseline": arguments.baseline, "this": sys.executable}
    figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for round_number in range(arguments.rounds):
        # They take turns to go first, so that a drift in the machine's speed favours neither.
        for side in sorted(pythons, reverse=round_number % 2 == 1):
            output = subprocess.check_output(
                [Path(pythons[side]).absolute(), *command], cwd=bench_only().name
            )
            for name, value in json.loads(output).items():
                figures[name][side] += value if isinstance(value, list) else [value]

    for name, sides in figures.items():
        ratio = statistics.median(sides["this"]) / statistics.median(sides["baseline"])
        print(
            f"{name}: {ratio:.2f} of the baseline, "
            f"{_spread(sides['this'])} against {_spread(sides['baseline'])} {unit}"
        )


def _spread(values: list[float]) -> str:
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_flags(parser)
    arguments, others = parser.parse_known_args()
    if arguments.baseline is None:
        parser.error("--baseline is required")
    compare(["-m", "microengine", "bench", "throughput", "--json", *others], arguments, "tokens/s")


if __name__ == "__main__":
    main()
