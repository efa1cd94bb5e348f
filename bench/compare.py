"""Runs microengine and its peers in turn on the standard workloads, and writes a table, JSON and a chart."""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

import roofline
from microengine import Engine
from microengine.bench.workloads import WORKLOADS, Workload
from microengine.cli.bench import tokens_per_second
from microengine.config import DEFAULT_MODEL
from microengine.models.checkpoint import open_checkpoint
from microengine.weights.hub import ModelFiles
from microengine.worker.host import usable_cores

# Which of a peer's settings is fastest depends on the CPU and the workload, so each runs in two.
PEERS = [
    ("llama.cpp", "float16"),
    ("llama.cpp", "bfloat16"),
    ("OpenVINO", "f16 cache"),
    ("OpenVINO", "u8 cache"),
]
PEERS += [("transformers", "float32")]
INT8_PEERS = [("llama.cpp", "Q8_0"), ("OpenVINO", "int8")]
SETTLE_SECONDS = 0.5  # for the last engine's threads to stop spinning


class Peer:
    def __init__(self, environment: Path, model: str, name: str, variant: str) -> None:
        source, cache = (
            ModelFiles(model, None).folder,
            environment / "models" / model.replace("/", "--"),
        )
        self._log = environment / f"{name}-{variant}.log"
        # The peers' environment pins an older transformers.
        python = sys.executable if name == "transformers" else environment / "bin/python"
        command = [python, Path(__file__).with_name("peer.py"), name, variant, source, cache]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*map(str, command), str(usable_cores())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        self.tokens_per_second(
            Workload([(4, 1)], {"temperature": 0.0}), 16, 0
        )  # waits until it has loaded

    def tokens_per_second(self, workload: Workload, vocab_size: int, repeat: int) -> float:
        lengths = [output for _, output in workload.lengths]
        job = {
            "prompts": workload.prompts(vocab_size, repeat),
            "lengths": lengths,
            "sampling": workload.sampling,
        }
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(json.dumps(job).encode() + b"\n")
        self._process.stdin.flush()
        if not (reply := self._process.stdout.readline()):
            sys.exit(f"a peer failed: see {self._log}")
        return workload.tokens / float(reply)


class Race(NamedTuple):
    """One workload at one weight width."""

    runs: dict[str, list[float]]  # tokens/s by engine, microengine first
    limits: list[float]  # measured beside each repeat

    @property
    def medians(self) -> dict[str, float]:
        return {engine: statistics.median(speeds) for engine, speeds in self.runs.items()}

    @property
    def lead(self) -> float:
        ours, *peers = self.medians.values()
        return ours / max(peers)

    @property
    def share_of_limit(self) -> float:
        return self.medians["microengine"] / statistics.median(self.limits)


def table(races: dict[str, Race]) -> str:
    def cell(speeds: list[float] | None) -> str:
        return (
            f"{statistics.median(speeds):.0f} ({min(speeds):.0f} to {max(speeds):.0f})"
            if speeds
            else ""
        )

    rows = [["Tokens/s, median (range)", *races], ["---"] * (1 + len(races))]
    for engine in dict.fromkeys(engine for race in races.values() for engine in race.runs):
        rows.append([engine, *(cell(race.runs.get(engine)) for race in races.values())])
    rows.append(["The machine's limit", *(cell(race.limits) for race in races.values())])
    rows.append(
        ["microengine / the fastest peer", *(f"**{race.lead:.2f}x**" for race in races.values())]
    )
    rows.append(
        ["microengine / the limit", *(f"{race.share_of_limit:.0%}" for race in races.values())]
    )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def chart(races: dict[str, Race], path: Path) -> None:
    figure = Figure(figsize=(10, 2.2 * -(-len(races) // 2)), layout="constrained")
    for index, (name, race) in enumerate(races.items(), 1):
        title = f"{name}: {race.lead:.2f}x the best peer, {race.share_of_limit:.0%} of the limit"
        axes = figure.add_subplot(-(-len(races) // 2), 2, index, xlabel="tokens/s")
        axes.set_title(title, fontsize=10)
        axes.barh(
            list(race.medians),
            list(race.medians.values()),
            color=["C0"] + ["silver"] * len(race.runs),
        )
        axes.axvline(statistics.median(race.limits), color="grey", linestyle=":")
        axes.invert_yaxis()
    figure.savefig(path, dpi=100)


def run_race(
    workload: Workload, int8: bool, peers: dict[str, Peer], arguments: argparse.Namespace
) -> Race:
    spec, race = (
        open_checkpoint(arguments.model, None).spec,
        Race({name: [] for name in ["microengine", *peers]}, []),
    )
    assert spec
    with Engine(
        arguments.model, speculation="off", quantization="int8" if int8 else None
    ) as engine:
        for repeat in range(1 + arguments.repeats):
            machine = roofline.measure(arguments.peers)
            print(machine, file=sys.stderr)
            race.limits.extend(
                [roofline.limit(spec, workload, machine, 1 if int8 else 2)] if repeat else []
            )
            for label, results in race.runs.items():
                time.sleep(SETTLE_SECONDS)
                if label in peers:
                    speed = peers[label].tokens_per_second(workload, engine.vocab_size, repeat)
                else:
                    speed = tokens_per_second(engine, workload, repeat)
                print(f"{repeat or 'warm-up'}: {label} {speed:.1f}", file=sys.stderr, flush=True)
                results.extend([speed] if repeat else [])
    return race


def main() -> None:
    names = [*WORKLOADS, "single-int8"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peers", type=Path, default=Path(".peers"), help="the environment of bench/peers.txt"
    )
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a SmolLM2 model")
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--without", choices=sorted({name for name, _ in PEERS}), help="a peer to leave out"
    )
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--output", type=Path, default=Path(".peers/compare"), help="gets .md, .json and .png"
    )
    arguments = parser.parse_args()

    start = functools.cache(functools.partial(Peer, arguments.peers, arguments.model))
    races = {}
    for name in arguments.workloads:
        int8 = name.endswith("-int8")
        peers = {
            ", ".join(peer): start(*peer)
            for peer in (INT8_PEERS if int8 else PEERS)
            if peer[0] != arguments.without
        }
        races[name] = run_race(WORKLOADS[name.removesuffix("-int8")], int8, peers, arguments)
    print(text := table(races))
    arguments.output.with_suffix(".md").write_text(text + "\n")
    arguments.output.with_suffix(".json").write_text(
        json.dumps({name: race._asdict() for name, race in races.items()})
    )
    chart(races, arguments.output.with_suffix(".png"))


if __name__ == "__main__":
    main()
