"""The command for a bare machine with a GPU."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from bench.gpu.check import TEST_FILES

TESTS = Path(__file__).parents[1]
ABSENT = "gguf av PIL peft compressed_tensors openai anthropic agents ray trl jsonschema matplotlib"


def test_it_lists_every_file_that_has_gpu_tests():
    marked = re.compile(r"mark\.gpu|\(subject\b")
    paths = [path for path in TESTS.rglob("test_*.py") if marked.search(path.read_text())]
    paths.remove(Path(__file__))
    assert {str(path.relative_to(TESTS)) for path in paths} == set(TEST_FILES)


@pytest.mark.slow
def test_those_files_load_without_the_packages_that_only_other_tests_use():
    hiding = f"sys.modules.update(dict.fromkeys({ABSENT.split()}))"
    code = f"import sys, pytest; {hiding}; sys.exit(pytest.main())"
    files = [TESTS / name for name in TEST_FILES]
    command = [sys.executable, "-c", code, "-q", "--gpu", "--collect-only", *files]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
