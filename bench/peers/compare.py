"""Runs microengine and its peers in turn on the standard workloads.

It writes the results as a table, as JSON and as a chart.
"""

import argparse
import functools
import json
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from bench.support import roofline
from microengine import Engine
from microengine.bench.throughput import tokens_per_second
from microengine.bench.workloads import GREEDY, WORKLOADS, Workload
from microengine.config import DEFAULT_MODEL
from microengine.models.find import find_files
from microengine.startup.host import usable_cores


class PeerSetting(NamedTuple):
    """Another engine, in one of the variants that peer.py knows."""

    name: str
    variant: str

    @property
    def label(self) -> str:
        return f"{self.name}, {self.variant}"


# Which of a peer's settings is fastest depends on the CPU and the workload, so each runs in two.
PEERS = [
    PeerSetting("llama.cpp", "float16"),
    PeerSetting("llama.cpp", "bfloat16"),
    PeerSetting("OpenVINO", "f16 cache"),
    PeerSetting("OpenVINO", "u8 cache"),
    PeerSetting("transformers", "float32"),
]
INT8_PEERS = [PeerSetting("llama.cpp", "Q8_0"), PeerSetting("OpenVINO", "int8")]

OURS = "microengine"
SETTLE_SECONDS = 0.5  # for the last engine's threads to stop spinning
CHART_COLUMNS = 2


class Peer:
    """A process of peer.py, which holds another engine and times the jobs that it is sent."""

    def __init__(self, environment: Path, model: str, setting: PeerSetting) -> None:
        python = environment / "bin/python"
        if setting.name == "transformers":  # the peers' environment pins an older one
            python = Path(sys.executable)
        command: list[str | Path] = [python, "-m", "bench.peers.peer"]
        source = Path(model) if Path(model).is_file() else find_files(model).folder
        cache = environment / "models" / model.replace("/", "--")
        threads = str(usable_cores())

        self._log = environment / f"{setting.name}-{setting.variant}.log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*command, setting.name, setting.variant, source, cache, threads],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

        # The reply to a first, tiny job shows that it has loaded.
        self.tokens_per_second(Workload([(4, 1)], GREEDY), vocab_size=16, repeat=0)

    def tokens_per_second(self, workload: Workload, vocab_size: int, repeat: int) -> float:
        """Runs the workload once, and returns its speed."""
        job = {
            "prompts": workload.prompts(vocab_size, repeat),
            "lengths": workload.output_lengths,
            "sampling": workload.sampling,
        }
        return workload.tokens / self._ask(job)

    def perplexity(self, windows: list[list[int]]) -> float:
        """Scores windows of one length. Only llama.cpp can."""
        return self._ask({"prompts": windows, "lengths": [], "sampling": {}, "scores": True})

    def _ask(self, job: Mapping[str, object]) -> float:
        assert self._process.stdin and self._process.stdout
        print(json.dumps(job), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            sys.exit(f"a peer failed: see {self._log}")
        return float(answer)


@functools.cache
def running_peer(environment: Path, model: str, setting: PeerSetting) -> Peer:
    """Starts a peer, or returns the one that an earlier workload started."""
    return Peer(environment, model, setting)


class Race(NamedTuple):
    """The results of one workload at one weight width, in tokens/s."""

    runs: dict[str, list[float]]  # by engine, with microengine first
    limits: list[float]  # the machine's, measured beside each repeat

    @property
    def medians(self) -> dict[str, float]:
        return {engine: statistics.median(speeds) for engine, speeds in self.runs.items()}

    @property
    def lead(self) -> float:
        """Our speed as a multiple of the fastest peer's."""
        fastest_peer = max(speed for engine, speed in self.medians.items() if engine != OURS)
        return self.medians[OURS] / fastest_peer

    @property
    def share_of_limit(self) -> float:
        return self.medians[OURS] / statistics.median(self.limits)


def run_race(name: str, arguments: argparse.Namespace) -> Race:
    """Runs one workload on each engine in turn, once to warm up and then for each repeat."""
    workload = WORKLOADS[name.removesuffix("-int8")]
    if name.endswith("-int8"):
        settings = INT8_PEERS
        quantization = "int8"
        bytes_per_weight = 1
    else:
        settings = PEERS
        quantization = None
        bytes_per_weight = 2

    peers = {
        setting.label: running_peer(arguments.peers, arguments.model, setting)
        for setting in settings
        if setting.name != arguments.without
    }
    sizes = roofline.ModelSizes.of(arguments.model)

    race = Race(runs={label: [] for label in [OURS, *peers]}, limits=[])
    with Engine(arguments.model, speculation="off", quantization=quantization) as engine:
        for repeat in range(1 + arguments.repeats):
            machine = roofline.measure(arguments.peers)
            print(machine, file=sys.stderr)
            speeds = take_turns(engine, peers, workload, repeat)
            if repeat == 0:
                continue
            race.limits.append(roofline.limit(sizes, workload, machine, bytes_per_weight))
            for label, speed in speeds.items():
                race.runs[label].append(speed)
    return race


def take_turns(
    engine: Engine, peers: dict[str, Peer], workload: Workload, repeat: int
) -> dict[str, float]:
    """Runs the workload once on each engine, and returns their speeds."""
    speeds = {}
    for label in [OURS, *peers]:
        time.sleep(SETTLE_SECONDS)
        if label == OURS:
            speeds[label] = tokens_per_second(engine, workload, repeat)
        else:
            speeds[label] = peers[label].tokens_per_second(workload, engine.vocab_size, repeat)
        print(f"{repeat or 'warm-up'}: {label} {speeds[label]:.1f}", file=sys.stderr, flush=True)
    return speeds


def format_speeds(speeds: list[float] | None) -> str:
    if not speeds:
        return ""
    digits = 1 if max(speeds) < 100 else 0
    middle = statistics.median(speeds)
    return f"{middle:.{digits}f} ({min(speeds):.{digits}f} to {max(speeds):.{digits}f})"


def markdown_table(races: dict[str, Race]) -> str:
    """Returns a table with a column for each race and a row for each engine."""
    columns = races.values()
    rows = {"Tokens/s, median (range)": list(races), "---": ["---"] * len(races)}
    for engine in dict.fromkeys(engine for race in columns for engine in race.runs):
        rows[engine] = [format_speeds(race.runs.get(engine)) for race in columns]
    rows["microengine / the fastest peer"] = [f"**{race.lead:.2f}x**" for race in columns]
    if all(race.limits for race in columns):
        rows["The machine's limit"] = [format_speeds(race.limits) for race in columns]
        rows["microengine / the limit"] = [f"{race.share_of_limit:.0%}" for race in columns]
    return "\n".join(f"| {title} | {' | '.join(cells)} |" for title, cells in rows.items())


def save_chart(races: dict[str, Race], path: Path) -> None:
    """Draws a bar chart for each race, with the machine's limit as a dotted line."""
    rows = math.ceil(len(races) / CHART_COLUMNS)
    figure = Figure(figsize=(10, 2.2 * rows), layout="constrained")
    for index, (name, race) in enumerate(races.items(), start=1):
        title = f"{name}: {race.lead:.2f}x the best peer, {race.share_of_limit:.0%} of the limit"
        colors = ["C0"] + ["silver"] * (len(race.runs) - 1)

        axes = figure.add_subplot(rows, CHART_COLUMNS, index, xlabel="tokens/s")
        axes.set_title(title, fontsize=10)
        axes.barh(list(race.medians), list(race.medians.values()), color=colors)
        axes.axvline(statistics.median(race.limits), color="grey", linestyle=":")
        axes.invert_yaxis()
    figure.savefig(path, dpi=100)


def parse_arguments() -> argparse.Namespace:
    workloads = [*WORKLOADS, "single-int8"]
    peer_names = sorted({setting.name for setting in PEERS})

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peers", type=Path, default=Path(".peers"), help="the environment of requirements.txt"
    )
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a SmolLM2 model")
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--without", choices=peer_names, help="a peer to leave out")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--output", type=Path, default=Path(".peers/compare"), help="gets .md, .json and .png"
    )
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    races = {name: run_race(name, arguments) for name in arguments.workloads}

    table = markdown_table(races)
    print(table)

    records = {name: race._asdict() for name, race in races.items()}
    arguments.output.with_suffix(".md").write_text(table + "\n")
    arguments.output.with_suffix(".json").write_text(json.dumps(records))
    save_chart(races, arguments.output.with_suffix(".png"))


if __name__ == "__main__":
    main()
