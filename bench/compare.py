"""Runs microengine, llama.cpp and OpenVINO GenAI in turn on the standard workloads, and prints a table."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

from microengine import Engine
from microengine.cli.bench import tokens_per_second
from microengine.cli.workloads import WORKLOADS, Workload
from microengine.config import DEFAULT_MODEL
from microengine.models.files import ModelFiles
from microengine.runner.host import usable_cores

# Which of a peer's settings is fastest depends on the CPU and the workload, so each runs in two.
PEERS = [("llama.cpp", "float16"), ("llama.cpp", "bfloat16"), ("OpenVINO", "f16 cache"), ("OpenVINO", "u8 cache")]
SETTLE_SECONDS = 0.5  # for the last engine's threads to stop spinning


class Peer:
    def __init__(self, environment: Path, model: str, name: str, variant: str) -> None:
        source, cache = ModelFiles(model, None).folder, environment / "models" / model.replace("/", "--")
        self._log = environment / f"{name}-{variant}.log"
        command = [environment / "bin/python", Path(__file__).with_name("peer.py"), name, variant, source, cache]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*map(str, command), str(usable_cores())], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
            )
        self.tokens_per_second(Workload([(4, 1)], {"temperature": 0.0}), 16, 0)  # waits until it has loaded

    def tokens_per_second(self, workload: Workload, vocab_size: int, repeat: int) -> float:
        lengths = [output for _, output in workload.lengths]
        job = {"prompts": workload.prompts(vocab_size, repeat), "lengths": lengths, "sampling": workload.sampling}
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(json.dumps(job).encode() + b"\n")
        self._process.stdin.flush()
        if not (reply := self._process.stdout.readline()):
            sys.exit(f"a peer failed: see {self._log}")
        return workload.tokens / float(reply)


def table(runs: dict[str, dict[str, list[float]]]) -> str:
    """`runs[workload][engine]` holds tokens/s, and microengine comes first."""
    rows = [["Tokens/s, median (range)", *runs], ["---"] * (1 + len(runs))]
    for engine in next(iter(runs.values())):
        results = (by_engine[engine] for by_engine in runs.values())
        rows.append([engine, *(f"{statistics.median(r):.0f} ({min(r):.0f} to {max(r):.0f})" for r in results)])
    medians = ([statistics.median(results) for results in by_engine.values()] for by_engine in runs.values())
    rows.append(["microengine / the fastest peer", *(f"**{ours / max(peers):.2f}x**" for ours, *peers in medians)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, default=Path(".peers"), help="the environment of bench/peers.txt")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a SmolLM2 model")
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()

    engine = Engine(arguments.model, speculation="off")
    peers = {f"{name}, {variant}": Peer(arguments.peers, arguments.model, name, variant) for name, variant in PEERS}
    runs: dict[str, dict[str, list[float]]] = {}
    for name in arguments.workloads:
        workload, runs[name] = WORKLOADS[name], {label: [] for label in ["microengine", *peers]}
        for repeat in range(1 + arguments.repeats):
            for label, results in runs[name].items():
                time.sleep(SETTLE_SECONDS)
                if label in peers:
                    speed = peers[label].tokens_per_second(workload, engine.vocab_size, repeat)
                else:
                    speed = tokens_per_second(engine, workload, repeat)
                print(f"{name} {repeat or 'warm-up'}: {label} {speed:.1f}", file=sys.stderr, flush=True)
                if repeat:
                    results.append(speed)
    print(table(runs))


if __name__ == "__main__":
    main()
