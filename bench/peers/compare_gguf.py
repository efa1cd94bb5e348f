"""Runs microengine and llama.cpp in turn on one GGUF file. `make_gguf.py` writes such files."""

import argparse
from pathlib import Path

from bench.cpu.perplexity import perplexity, prose_windows
from bench.peers.compare import OURS, Peer, PeerSetting, Race, markdown_table, take_turns
from microengine import Engine
from microengine.bench.workloads import GREEDY, WORKLOADS, Workload

# Which of the two is faster depends on the CPU, the file's types and the workload.
VARIANTS = ["repacked", "as stored"]


def run_race(engine: Engine, peers: dict[str, Peer], workload: Workload, seeds: list[int]) -> Race:
    """Runs the workload once for each seed, which chooses its prompts."""
    race = Race(runs={label: [] for label in [OURS, *peers]}, limits=[])
    for seed in seeds:
        for label, speed in take_turns(engine, peers, workload, seed).items():
            race.runs[label].append(speed)
    return race


def run_deep_race(engine: Engine, peers: dict[str, Peer], depth: int, repeats: int) -> Race:
    """Times decoding after a prompt that every engine has cached, but for its last token."""
    workload = Workload([(depth + 1, 32)], GREEDY)
    take_turns(engine, peers, workload, repeat=0)
    return run_race(engine, peers, workload, [0] * repeats)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument(
        "--peers", type=Path, default=Path(".peers"), help="the environment of requirements.txt"
    )
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--depth", type=int, default=0, help="also decode after this many tokens")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--scored-tokens", type=int, default=0, help="of prose, for a perplexity")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    settings = [PeerSetting("llama.cpp", variant) for variant in arguments.variants]
    peers = {each.label: Peer(arguments.peers, arguments.file, each) for each in settings}
    with Engine(arguments.file, device="cpu", speculation="off") as engine:
        take_turns(engine, peers, Workload([(32, 8)], GREEDY), repeat=0)  # to warm up
        seeds = list(range(1, 1 + arguments.repeats))
        races = {
            name: run_race(engine, peers, WORKLOADS[name], seeds) for name in arguments.workloads
        }
        if depth := arguments.depth:
            races[f"at {depth}"] = run_deep_race(engine, peers, depth, arguments.repeats)
        print(markdown_table(races), flush=True)

        if windows := prose_windows(engine, arguments.scored_tokens):
            ours = perplexity(engine, windows)
            theirs = peers[settings[0].label].perplexity(windows)
            print(f"perplexity {ours:.3f}, and {theirs:.3f} in llama.cpp: {ours / theirs - 1:+.2%}")


if __name__ == "__main__":
    main()
