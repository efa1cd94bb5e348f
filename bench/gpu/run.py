"""Measures the engine on a GPU, with random weights of Qwen3-0.6B's and Qwen3-8B's shapes.

It needs no network, and prints a Markdown table. It stops within eight minutes, a baseline
included. Tuning, each further column and the mixtures' shapes add their own time.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from typing import Any, NamedTuple

import msgspec
import torch

from bench.gpu import workloads
from bench.gpu.job import Job, read_reports
from bench.gpu.limits import Limits, measure_limits
from bench.gpu.processes import ROOT, run_until
from bench.gpu.table import END_MARKER, START_MARKER, Figures, Table, docs_have_markers, write_docs
from bench.support.checkouts import bench_only
from bench.support.random_model import (
    QWEN3_06B,
    QWEN3_5_35B_A3B,
    QWEN3_8B,
    QWEN3_30B_A3B,
    Shape,
    save_model,
    save_without_weights,
    toy_of,
)

TOTAL_SECONDS = 460  # which leaves 20 for this script's own start and end
PART_SECONDS = 170  # for one process: a start, with cold compiles, and its workloads
TUNER_START_SECONDS = 120

THIS_COMMIT = "This commit"
NO_SPECULATION = {"speculation": "off"}  # replies to random prompts loop, which would flatter it


class Model(NamedTuple):
    name: str
    shape: Shape
    shows_overheads: bool  # whether the server and the sampler are measured with it
    fits_a_disk: bool = True  # or else its weights are sampled in the GPU's memory, in extra time


class Column(NamedTuple):
    """One way of running the workloads."""

    name: str
    engine_options: dict[str, Any]
    python: str = sys.executable
    is_extra: bool = False  # if so, it runs only the model's workloads, and in time of its own


MODELS = {
    "0.6B": Model("Qwen3-0.6B", QWEN3_06B, shows_overheads=True),
    "8B": Model("Qwen3-8B", QWEN3_8B, shows_overheads=False),
    "30B-A3B": Model("Qwen3-30B-A3B", QWEN3_30B_A3B, shows_overheads=False, fits_a_disk=False),
    "35B-A3B": Model("Qwen3.5-35B-A3B", QWEN3_5_35B_A3B, shows_overheads=False, fits_a_disk=False),
}
EXTRA_COLUMNS = {
    "inexact": Column("`exact=False`", NO_SPECULATION | {"exact": False}, is_extra=True),
    "int8": Column("int8", NO_SPECULATION | {"quantization": "int8"}, is_extra=True),
    "int4": Column("int4", NO_SPECULATION | {"quantization": "int4"}, is_extra=True),
    "speculation": Column("Default speculation", {}, is_extra=True),
    "transformers": Column("transformers", {}, is_extra=True),
}


class Runner:
    """Runs each part in a process of its own, and stops those that overrun."""

    def __init__(self) -> None:
        self.failures: list[str] = []
        self._started = time.monotonic()
        self._deadline = self._started + TOTAL_SECONDS

    def log(self, message: str) -> None:
        print(f"[{time.monotonic() - self._started:3.0f} s] {message}", file=sys.stderr, flush=True)

    def run(self, label: str, command: list[str], job: Job) -> str:
        """Runs a part within what is left of the total time, and returns its output."""
        seconds = min(PART_SECONDS, self._deadline - time.monotonic())
        return self._output(label, command, job, seconds)

    def run_extra(self, label: str, command: list[str], job: Job | None, seconds: float) -> str:
        """Runs a part whose time does not count towards the total."""
        started = time.monotonic()
        output = self._output(label, command, job, seconds)
        self._deadline += time.monotonic() - started
        return output

    def _output(self, label: str, command: list[str], job: Job | None, seconds: float) -> str:
        if seconds <= 0:
            self.failures.append(f"{label}: no time was left")
            return ""

        self.log(label)
        with tempfile.TemporaryFile() as output:
            status = run_until(
                command, msgspec.json.encode(job), output, seconds, bench_only().name
            )
            if status is None:
                self.failures.append(f"{label}: not finished in {seconds:.0f} s")
            elif status:
                self.failures.append(f"{label}: exit status {status}")
            output.seek(0)
            return output.read().decode()


def measure_column(runner: Runner, model: Model, column: Column, job: Job) -> Figures:
    """Returns as many of a column's figures as could be measured."""
    label = f"{model.name}, {column.name}"
    job = msgspec.structs.replace(job, engine_options=column.engine_options)
    command = [column.python, "-m", "bench.gpu.measure"]

    if column is EXTRA_COLUMNS["transformers"]:
        command = [column.python, "-m", "bench.gpu.measure_transformers"]
        decoding = {name: job.workloads[name] for name in (workloads.SINGLE, workloads.BATCH)}
        job = msgspec.structs.replace(job, workloads=decoding)
    if column.is_extra or not model.fits_a_disk:
        return read_reports(runner.run_extra(label, command, job, PART_SECONDS))
    if not model.shows_overheads:
        return read_reports(runner.run(label, command, job))

    offline = msgspec.structs.replace(job, sampler_cases=workloads.SAMPLER_CASES)
    served = msgspec.structs.replace(
        job, workloads={workloads.OVER_HTTP: job.workloads[workloads.BATCH]}
    )
    output = runner.run(label, command, offline)
    command = [column.python, "-m", "bench.gpu.measure_http"]
    output += runner.run(f"{label}, over HTTP", command, served)
    return read_reports(output)


def measure_model(
    runner: Runner, model: Model, columns: list[Column], arguments: argparse.Namespace
) -> dict[str, Figures]:
    """Returns each column's figures. The weights are on disk only while they are needed."""
    with tempfile.TemporaryDirectory() as folder:
        if model.fits_a_disk:
            runner.log(f"{model.name}, writing the weights")
            save_model(folder, model.shape, arguments.device)
            torch.cuda.empty_cache()
        else:  # which only this commit's engine can start
            save_without_weights(folder, model.shape)
            ours = [column for column in columns if column.python == sys.executable]
            columns = [column for column in ours if column is not EXTRA_COLUMNS["transformers"]]

        if arguments.tune and model.fits_a_disk:
            command = [sys.executable, "-m", "microengine", "tune", folder]
            command += ["--seconds", str(arguments.tune), "--device", str(arguments.device)]
            seconds = arguments.tune + TUNER_START_SECONDS
            runner.log(runner.run_extra(f"{model.name}, tuning", command, None, seconds))

        job = Job(
            folder=folder,
            has_weights=model.fits_a_disk,
            vocab_size=model.shape["vocab_size"],
            device=str(arguments.device),
            engine_options={},
            workloads=workloads.timed_workloads(arguments.scale),
            seeded=workloads.seeded_requests(arguments.scale),
            sampler_cases={},
        )
        return {column.name: measure_column(runner, model, column, job) for column in columns}


def measure_table(runner: Runner, limits: Limits, arguments: argparse.Namespace) -> Table:
    columns = [Column(THIS_COMMIT, NO_SPECULATION)]
    baseline = None
    if arguments.baseline:
        baseline = arguments.baseline_name
        columns.append(Column(baseline, NO_SPECULATION, python=arguments.baseline))
    columns += [column for key, column in EXTRA_COLUMNS.items() if key in arguments.also]
    table = Table([column.name for column in columns], baseline, limits)

    for key in arguments.shapes:
        model = MODELS[key]
        if arguments.scale > 1:
            model = model._replace(name=f"Toy for {model.name}", shape=toy_of(model.shape))
        results: dict[str, Figures] = {column.name: {} for column in columns}
        results |= measure_model(runner, model, columns, arguments)

        rows = workloads.model_rows(model.shape, arguments.scale)
        if model.shows_overheads:
            rows += workloads.overhead_rows(model.shape, arguments.scale)
        for row in rows:
            table.add(model.name, row, results)
    return table


def caption(limits: Limits, arguments: argparse.Namespace) -> str:
    """Says what was measured, and on what."""
    card = str(arguments.device)
    if arguments.device.type == "cuda":
        card = torch.cuda.get_device_name(arguments.device)
    tiles = "The tuner was not run."
    if arguments.tune:
        tiles = f"The tuner had {arguments.tune} s for each shape."
    return (
        f"Commit {arguments.commit or current_commit()} on {card}, with torch {torch.__version__}. "
        f"{tiles}\nIn the same run, the device read {limits.bytes_per_second / 1e9:,.0f} GB/s and "
        f"multiplied bfloat16 matrices at {limits.flops_per_second / 1e12:,.1f} TFLOP/s."
    )


def current_commit() -> str:
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.check_output(command, cwd=ROOT, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def python_path(name: str) -> str:
    """Finds a program, so that a wrong name is refused before anything is measured."""
    path = shutil.which(name)
    if path is None:
        raise argparse.ArgumentTypeError(f"{name} is not a program")
    return path


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", type=torch.device, default="cuda:0")
    add("--shapes", nargs="+", choices=MODELS, default=["0.6B", "8B"], help="the models to measure")
    add(
        "--toy",
        dest="scale",
        action="store_const",
        const=workloads.TOY_SCALE,
        default=1,
        help="tiny models and short workloads, to try the script",
    )
    add(
        "--baseline",
        type=python_path,
        metavar="PYTHON",
        help="the Python of an environment with another commit installed",
    )
    add("--baseline-name", default="Baseline", help="the heading of the baseline's column")
    add("--also", nargs="+", choices=EXTRA_COLUMNS, default=[], help="further columns")
    add("--tune", type=int, metavar="SECONDS", help="first tune each shape for this long")
    add("--commit", help="the name of this commit (default: ask git)")
    add("--write-docs", action="store_true", help="put the table into docs/gpu.md")

    arguments = parser.parse_args()
    if arguments.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA card; --device cpu --toy tries the script without one")
    if arguments.write_docs and not docs_have_markers():
        parser.error(f"docs/gpu.md needs the lines {START_MARKER} and {END_MARKER}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    runner = Runner()
    limits = measure_limits(arguments.device, arguments.scale)
    table = measure_table(runner, limits, arguments)
    text = f"{caption(limits, arguments)}\n\n{table.markdown()}"
    runner.log("done")
    print(text, flush=True)

    for failure in runner.failures:
        print(f"failed: {failure}", file=sys.stderr)
    if arguments.write_docs and runner.failures:
        print("docs/gpu.md was left as it is", file=sys.stderr)
    elif arguments.write_docs:
        write_docs(text)

    return int(bool(runner.failures))


if __name__ == "__main__":
    sys.exit(main())
