"""Runs microengine and llama.cpp in turn on one GGUF file. `make_gguf.py` writes such files."""

import argparse
from pathlib import Path

from bench.cpu.perplexity import perplexity, prose_windows
from bench.peers.compare import OURS, Peer, PeerSetting, Race, markdown_table, take_turns
from microengine import Engine
from microengine.bench.workloads import WORKLOADS

LLAMA_CPP = "llama.cpp"


def run_race(engine: Engine, peer: Peer, workload: str, repeats: int) -> Race:
    race = Race(runs={OURS: [], LLAMA_CPP: []}, limits=[])
    for repeat in range(1, repeats + 1):
        speeds = take_turns(engine, {LLAMA_CPP: peer}, WORKLOADS[workload], repeat)
        for label, speed in speeds.items():
            race.runs[label].append(speed)
    return race


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument(
        "--peers", type=Path, default=Path(".peers"), help="the environment of requirements.txt"
    )
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--scored-tokens", type=int, default=0, help="of prose, for a perplexity")
    arguments = parser.parse_args()

    peer = Peer(arguments.peers, arguments.file, PeerSetting(LLAMA_CPP, "file"))
    with Engine(arguments.file, device="cpu", speculation="off") as engine:
        take_turns(engine, {LLAMA_CPP: peer}, WORKLOADS["single"], repeat=0)  # to warm up
        races = {
            name: run_race(engine, peer, name, arguments.repeats) for name in arguments.workloads
        }
        print(markdown_table(races), flush=True)

        if windows := prose_windows(engine, arguments.scored_tokens):
            ours = perplexity(engine, windows)
            theirs = peer.perplexity(windows)
            print(f"perplexity {ours:.3f}, and {theirs:.3f} in llama.cpp: {ours / theirs - 1:+.2%}")


if __name__ == "__main__":
    main()
