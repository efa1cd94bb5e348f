"""Whatever a release offered is still offered. Additions are allowed.

Each folder here was written by the release that it is named after, and never changes.
"""

import json
import shutil
from pathlib import Path

import pytest

import surface

RELEASES = [path.parent for path in Path(__file__).parent.glob("*/python.txt")]

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def missing(pinned, lines):
    promised = set(pinned.read_text().splitlines())
    assert promised
    return sorted(promised - set(lines))


@pytest.fixture(scope="module")
def flags():
    return list(surface.flags())


@pytest.fixture(scope="module")
def routes(tiny):
    return list(surface.routes(tiny()))


def test_public_names_and_signatures(release):
    assert missing(release / "python.txt", surface.python_api()) == []


@pytest.mark.grid
def test_flags(release, flags):
    assert missing(release / "flags.txt", flags) == []


@pytest.mark.grid
def test_routes_and_reply_fields(release, routes):
    assert missing(release / "routes.txt", routes) == []


@pytest.mark.slow
def test_an_unfinished_batch_output_resumes_under_its_config_file(release, tiny, tmp_path):
    job = shutil.copytree(release, tmp_path / "job")
    output = job / "output.jsonl"
    *whole, _ = output.read_bytes().splitlines(keepends=True)
    # The first release wrote no manifest, so its job needs no model of its own.
    run = surface.run_batch("model" if (job / "model").is_dir() else tiny(), job, "--resume")
    assert run.returncode == 1 and "2 of the records" in run.stderr, run.stderr
    assert "max_model_len=96, max_num_seqs=4" in run.stderr

    lines = output.read_bytes().splitlines(keepends=True)
    assert lines[: len(whole)] == whole and len(lines) == 2 * len(whole)
    assert missing(release / "batch.txt", surface.describe_batch_output(output)) == []
    # The input asks the same things twice, so the release's own replies are the oracle.
    before, after = json.loads(lines[0]), json.loads(lines[len(whole)])
    assert (after["text"], after["usage"]["total_tokens"]) == (
        before["text"],
        before["usage"]["total_tokens"],
    )
