"""Kills a batch job at random moments, resumes it, and compares it with an unbroken run."""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

SAMPLING = ["--seed", "1", "--logprobs", "2", "--max-tokens", "8", "--ignore-eos"]
POLL_SECONDS = 0.001
LAST_KILL_SHARE = 0.95  # of the output's size, so that the job cannot end before its kill


def command(model: str, source: Path, output: Path) -> list[str]:
    files = ["--input", str(source), "--output", str(output), "--resume"]
    return [sys.executable, "-m", "microengine", "generate", model, *files, *SAMPLING]


def size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def kill_at_size(arguments: list[str], output: Path, size: int) -> bool:
    """Kills a run once it has written something, and the output has this size.

    Returns False if the run ended by itself.
    """
    size = max(size, size_of(output) + 1)
    with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and size_of(output) < size:
            time.sleep(POLL_SECONDS)
        process.kill()
    return process.returncode == -signal.SIGKILL


def results(output: Path) -> list[dict[str, Any]]:
    """Returns the lines, less the count of cached tokens, which depends on the schedule."""
    lines = [json.loads(line) for line in output.read_bytes().splitlines()]
    for line in lines:
        del line["usage"]["prompt_tokens_details"]
    return lines


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--records", type=int, default=10_000)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="chooses the moments")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "prompts.txt")
        unbroken = Path(folder, "unbroken.jsonl")
        broken = Path(folder, "broken.jsonl")
        source.write_text("".join(f"Story {index}:\n" for index in range(options.records)))
        subprocess.run(command(options.model, source, unbroken), check=True)

        arguments = command(options.model, source, broken)
        last_size = int(size_of(unbroken) * LAST_KILL_SHARE)
        kills = 0
        for size in sorted(random.Random(options.seed).sample(range(last_size), options.kills)):
            if kill_at_size(arguments, broken, size):
                kills += 1
                num_lines = broken.read_bytes().count(b"\n")
                print(f"killed after {num_lines} lines", flush=True)
        subprocess.run(arguments, check=True)

        expected = results(unbroken)
        resumed = results(broken)

    num_equal = sum(ours == theirs for ours, theirs in zip(resumed, expected, strict=False))
    print(f"{kills} kills, {len(resumed)} lines for {options.records} records")
    print(f"{num_equal} have the unbroken run's id, tokens and logprobs")
    passed = kills == options.kills and num_equal == len(resumed) == options.records
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
