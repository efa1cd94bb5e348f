"""Times `update_weights` against a restart. Each is timed up to the first token that follows."""

import argparse
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from safetensors.torch import load_file

from microengine import Engine, SamplingParams
from microengine.config import DEFAULT_MODEL
from microengine.control.given import NewWeights, files_at
from microengine.models.checkpoint import open_checkpoint

PROMPT = "Hello"
NEW_PROCESS = f"""
import sys
from microengine import Engine, SamplingParams
Engine(sys.argv[1]).generate({PROMPT!r}, SamplingParams(max_tokens=1), progress=False)
print("done", flush=True)
"""


def first_token(engine: Engine) -> None:
    engine.generate(PROMPT, SamplingParams(max_tokens=1), progress=False)


def time_new_process(folder: Path) -> float:
    """What a restart is for a server or a script. It includes the imports, and not the exit."""
    started = time.perf_counter()
    command = [sys.executable, "-c", NEW_PROCESS, str(folder)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        if not process.stdout or process.stdout.readline() != "done\n":
            raise RuntimeError("the new process made no token")
        return time.perf_counter() - started


def time_new_engine(folder: Path) -> float:
    """The cheapest restart there is: the process has loaded this model before."""
    started = time.perf_counter()
    with Engine(folder) as engine:
        first_token(engine)
        return time.perf_counter() - started


def time_update(engine: Engine, weights: NewWeights) -> float:
    started = time.perf_counter()
    engine.update_weights(weights)
    first_token(engine)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()

    folder = open_checkpoint(arguments.model, None).folder
    stored = {
        name: tensor.clone()  # out of the mapped file, as a trainer's are
        for file in files_at(folder)
        for name, tensor in load_file(file).items()
    }
    as_float32 = {name: tensor.float() for name, tensor in stored.items()}

    seconds: dict[str, list[float]] = defaultdict(list)
    with Engine(folder) as engine:
        first_token(engine)
        cases: dict[str, Callable[[], float]] = {
            "new process": lambda: time_new_process(folder),
            "new Engine": lambda: time_new_engine(folder),
            "tensors as stored": lambda: time_update(engine, stored),
            "float32 tensors": lambda: time_update(engine, as_float32),
            "path": lambda: time_update(engine, folder),
        }
        for _ in range(arguments.repeats):  # in turns, so that a busy moment hits them all alike
            for name, case in cases.items():
                seconds[name].append(case())

    medians = {name: statistics.median(values) for name, values in seconds.items()}
    print(f"{'':18} {'median s':>8} {'range':>13} {'/ new process':>14} {'/ new Engine':>13}")
    for name, median in medians.items():
        spread = f"{min(seconds[name]):.3f}-{max(seconds[name]):.3f}"
        of_process = median / medians["new process"]
        of_engine = median / medians["new Engine"]
        print(f"{name:18} {median:8.3f} {spread:>13} {of_process:14.3f} {of_engine:13.3f}")


if __name__ == "__main__":
    main()
