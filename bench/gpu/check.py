"""Gives a verdict on this machine's GPU within eight minutes: `doctor`, and then the GPU tests.

Beside the engine's own packages it needs pytest, and peft for the tests of adapters. The files run
in parallel, with the most important first.
"""

import argparse
import importlib.util
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from bench.gpu.processes import ROOT, run_until

TEST_FILES = [
    "diagnostics/test_exactness.py",
    "core/worker/test_gpu_path.py",
    "core/test_invariance.py",
    "kernels/test_triton_attention.py",
    "kernels/test_triton_linear.py",
    "kernels/test_triton.py",
    "kernels/test_layer_ops.py",
    "kernels/test_blocks.py",
    "core/sampling/test_sampler.py",
    "models/test_families.py",
    "kernels/test_loras.py",
    "core/sampling/test_processed_logprobs.py",
    "kernels/test_tuner.py",
    "lora/test_mixed_batches.py",
    "lora/test_against_peft.py",
]
_SECONDS = 470
_SHOWN_LINES = 40  # of a part that did not pass


def run_part(name: str, command: list[str], deadline: float) -> str:
    """Prints how a part went, and returns its verdict."""
    if name.startswith("lora/") and not importlib.util.find_spec("peft"):
        print(f"{name}: left out, since peft is not installed", flush=True)
        return "left out"
    with tempfile.TemporaryFile() as output:
        status = run_until(command, b"", output, deadline - time.monotonic(), ROOT)
        output.seek(0)
        lines = output.read().decode(errors="replace").splitlines()
    verdict = "unfinished" if status is None else "failed" if status else "passed"
    shown = lines[-1:] if verdict == "passed" else lines[-_SHOWN_LINES:]
    print("\n  ".join([f"{name}: {verdict}", *shown]), flush=True)
    return verdict


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu tries the script without a GPU")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=_SECONDS)
    arguments = parser.parse_args()

    deadline = time.monotonic() + arguments.seconds
    parts = {
        "doctor": [sys.executable, "-m", "microengine", "doctor", "--device", arguments.device]
    }
    for name in TEST_FILES:
        parts[name] = [sys.executable, "-m", "pytest", "-q", "--gpu", "--tb=short", f"tests/{name}"]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        verdicts = list(pool.map(run_part, parts, parts.values(), [deadline] * len(parts)))
    print(", ".join(f"{verdicts.count(each)} {each}" for each in sorted(set(verdicts))))
    return int("failed" in verdicts or "unfinished" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
