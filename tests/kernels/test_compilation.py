"""What the CUDA kernels compile to, for each kind of card. `make check-cuda` runs these."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import microengine_kernels

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.compiles

ROOT = Path(__file__).parents[2]
# The KiB of shared memory that a program may have.
CARDS = {"90": 227, "90 experimental": 227, "100": 227, "120": 99, "75": 64, "80": 163}
CARDS |= {"86": 99, "89": 99}


def run_compiler(*arguments):
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, *arguments]
    run = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=ROOT)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def is_counted(variant, spilled_bytes):
    """A prompt's tile of quantised blocks spills a little, which its count of instructions has."""
    return re.search(r"Layout\(.*, 64, 128, 128, \w+\]", variant) and spilled_bytes <= 256


@pytest.mark.parametrize("card", CARDS)
def test_every_kernel_compiles_once_and_fits(card):
    report = json.loads(run_compiler("tests/support/triton_compilation.py", *card.split()))
    folder = Path(microengine_kernels.__file__).parent / "cuda"
    source = "".join(path.read_text() for path in folder.glob("*.py"))
    kernels = set(re.findall(r"def (\w+_kernel)\(", source))
    if "experimental" not in card:
        kernels.remove("_persistent_linear_kernel")
    if card == "75":
        kernels.remove("_linear_kernel")
    assert set(report["shared memory"]) == kernels
    assert report["at other sizes"] == report["at first"]
    assert {k: v for k, v in report["shared memory"].items() if v > 1024 * CARDS[card]} == {}
    assert report["early"] == []
    assert report["rejected tiles"] == []
    # Spills only cost speed, and the tiles are chosen for today's Triton on tensor cores.
    if card != "75" and not triton.__version__.startswith("3.6."):
        assert [spill for spill in report["spills"] if not is_counted(*spill)] == []


def test_the_quantised_loops_are_short_enough():
    assert "FP8" in run_compiler("-m", "bench.gpu.instructions")
