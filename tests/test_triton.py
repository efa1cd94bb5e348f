import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

SHARED_MEMORY = {"80": 163 * 1024, "90": 227 * 1024}  # the most that one block may have


def test_the_kernels_compile_for_real_cards(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).with_name("triton_compilation.py")
    run = subprocess.run([sys.executable, script], capture_output=True, text=True, env=environment)
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)
    assert {name.split()[-1] for name in report} == set(SHARED_MEMORY)
    assert [name for name, size in report.items() if size > SHARED_MEMORY[name.split()[-1]]] == []
