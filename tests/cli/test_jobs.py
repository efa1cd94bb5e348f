"""A job neither loses nor mixes its results."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch

from helpers import wait_until
from microengine import Engine, SamplingParams
from microengine.cli.jobs import run as job_run
from microengine.cli.jobs.output import Output
from microengine.cli.jobs.record import Record
from tiny_checkpoints import edit_json

SAMPLED = ["--seed", "1", "--max-tokens", "8", "--ignore-eos"]
TEMPLATE = "{{ messages[0].content }}"


class Job:
    """An input and an output in a folder of their own."""

    def __init__(self, run, model, folder):
        self._run = run
        self.model = model
        self.input = folder / "in.txt"
        self.output = folder / "out"
        self.manifest = folder / "out.microengine-job"
        self.input.write_text("a\nb\nc\n")

    def give(self, name, text):
        self.input = self.input.with_name(name)
        self.input.write_text(text)

    def arguments(self, *flags):
        files = ["--input", self.input, "--output", self.output]
        return ["generate", self.model, *files, *SAMPLED, *flags]

    def run(self, *flags):
        status, _, self.errors = self._run(*self.arguments(*flags))
        return status

    def cut(self, whole_lines):
        """Leaves the output as a kill does."""
        lines = self.output.read_bytes().splitlines(keepends=True)
        self.output.write_bytes(b"".join(lines[:whole_lines]) + lines[whole_lines][:30])

    def column(self, key):
        return [json.loads(line).get(key) for line in self.output.read_bytes().splitlines()]

    def assert_refused(self, cause, *flags):
        before = [self.output.read_bytes(), self.manifest.read_bytes()]
        assert self.run("--resume", *flags) == 2
        assert cause in self.errors
        assert [self.output.read_bytes(), self.manifest.read_bytes()] == before


@pytest.fixture
def job(run, folder, tmp_path):
    return Job(run, folder, tmp_path)


@pytest.fixture
def killed(job):
    """A job that stopped in its second line. `texts` holds what it would have written."""
    assert job.run() == 0
    job.texts = job.column("text")
    job.cut(1)
    return job


@pytest.fixture
def no_engine(monkeypatch):
    monkeypatch.setattr(job_run, "ServingEngine", lambda config: pytest.fail("a model loaded"))


def json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def sampled_text(model, prompt, seed):
    with Engine(model) as engine:
        params = SamplingParams(seed=seed, max_tokens=8, ignore_eos=True)
        return engine.generate(prompt, params)[0].outputs[0].text


@pytest.mark.slow
def test_a_second_run_is_refused_until_the_first_dies(job, tmp_path, monkeypatch):
    job.input = Path("/dev/stdin")  # the first run waits for more input, so it cannot end
    arguments = job.arguments("--resume", "--max-num-seqs", "1")
    command = [sys.executable, "-m", "microengine", *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as first:
        try:
            first.stdin.write(b"a\n" * 5)
            first.stdin.flush()
            wait_until(lambda: job.output.exists() and job.output.read_bytes().count(b"\n") == 2)
            job.input = tmp_path / "same.txt"
            job.input.write_text("a\n" * 5)
            with monkeypatch.context() as patch:
                patch.setattr(job_run, "ServingEngine", None)
                job.assert_refused("another run is writing")
        finally:
            first.kill()

    assert job.run("--resume") == 0
    assert job.column("line") == [1, 2, 3, 4, 5]


def test_other_options_are_refused_by_name(killed, no_engine):
    for flags in (
        ["--seed", "2"],
        ["--temperature", "1"],  # the model may have a default of its own
        ["--stop", "x"],
        ["--logit-bias", '{"5": 1}'],
        ["--chat"],
        ["--dtype", "bfloat16"],
        ["--quantization", "int8"],
        ["--max-model-len", "64"],
        ["--chat-template", TEMPLATE],
        ["--input-format", "json"],
    ):
        killed.assert_refused(f"{flags[0]} was ", *flags)
    killed.assert_refused("--n was the default and is now 2; --seed was 1", "--n", 2, "--seed", 3)


def test_options_with_no_bearing_may_differ(killed):
    flags = ["--max-num-seqs", 1, "--num-kv-blocks", 200, "--block-size", 32, "--device", "cpu"]
    flags += ["--speculation", "off", "--n", 1, "--dtype", "auto", "--input-format", "text"]
    assert killed.run("--resume", *flags) == 0
    assert killed.column("text") == killed.texts

    manifest = json.loads(killed.manifest.read_text())
    assert manifest["version"] == 1
    assert manifest["options"] == {"seed": 1, "max_tokens": 8, "ignore_eos": True, "device": "cpu"}


def test_a_template_is_known_by_its_text(job, tmp_path):
    path = tmp_path / "template.jinja"
    path.write_text(TEMPLATE)
    assert job.run("--chat-template", path) == 0
    assert job.run("--resume", "--chat-template", TEMPLATE) == 0
    path.write_text(TEMPLATE + "!")
    job.assert_refused("--chat-template", "--chat-template", path)


def test_the_same_model_at_another_path_resumes(killed, tmp_path):
    killed.model = shutil.copytree(killed.model, tmp_path / "copy", copy_function=shutil.copy)
    (killed.model / "notes.json").write_text("{}")
    assert killed.run("--resume") == 0
    assert killed.column("text") == killed.texts


def test_a_folder_with_other_contents_is_another_model(killed, no_engine):
    path = killed.model / "model.safetensors"
    tensors = {name: each.clone() for name, each in safetensors.torch.load_file(path).items()}
    tensors["model.norm.weight"][0] += 1
    safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})
    killed.assert_refused("differs in its weights from")

    edit_json(killed.model / "config.json", rms_norm_eps=0.1)
    killed.assert_refused("differs in its config.json, weights from")


def test_another_input_is_refused_though_the_lines_so_far_fit_it(killed, no_engine):
    killed.give("in.txt", "a\nb\n")
    killed.assert_refused("had 3 records")
    killed.give("in.txt", "a\nb\nother\n")
    killed.assert_refused("input differs")


def test_an_input_that_was_moved_saved_again_and_extended_resumes(killed):
    killed.give("moved.csv", "\ufeffa\r\nb\r\nc\r\nd\r\n")
    assert killed.run("--resume") == 0
    assert killed.column("line") == [1, 2, 3, 4]
    assert killed.column("text")[:3] == killed.texts


@pytest.mark.parametrize("left", [None, b"", b'{"id":"batch_req_12'])
def test_a_stale_manifest_does_not_block_a_new_job(killed, left):
    killed.output.unlink()
    if left is not None:
        killed.output.write_bytes(left)
    killed.give("other.txt", "x\ny\n")
    assert killed.run("--resume", "--seed", 2) == 0
    assert killed.column("line") == [1, 2]
    killed.assert_refused("--seed was 2")


def test_a_manifest_that_cannot_be_understood_is_refused(killed, no_engine):
    edit_json(killed.manifest, version=2)
    killed.assert_refused("version 2")
    killed.manifest.write_text("{")
    killed.assert_refused("damaged")


def test_an_output_that_lost_its_manifest_resumes_with_a_warning(killed):
    killed.manifest.unlink()
    assert killed.run("--resume") == 0
    assert "not checked" in killed.errors
    assert killed.column("text") == killed.texts


@pytest.mark.parametrize(
    ("name", "lines"),
    [("in.csv", ["id,prompt", "1,a", "1,a"]), ("in.txt", ["prompt,n", "b", "b"])],
)
def test_an_output_of_the_first_release_goes_on_as_it_began(job, name, lines):
    job.give(name, "\n".join(lines))
    first = {"id": Record(1, lines[0], is_json=False).id, "custom_id": None, "line": 1}
    job.output.write_text(json_lines(first | {"text": "", "error": None}))
    shared_noise = sampled_text(job.model, lines[1], seed=1)

    for _ in range(2):  # the second time, it has a manifest
        assert job.run("--resume") == 0
        assert job.column("text") == ["", shared_noise, shared_noise]
        assert job.column("extra") == [None] * 3
        job.cut(1)
    job.assert_refused("--seed was 1", "--seed", 2)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text[: len(text) // 2], "shrunk"),
        (lambda text: text[: len(text) // 2 + 5], "line 21 differs"),
        (lambda text: "y" + text[1:], "line 1 differs"),
        (lambda text: text + "more\n", "grown"),
    ],
)
def test_an_input_that_changes_during_the_run_is_an_error(job, monkeypatch, change, cause):
    monkeypatch.setattr("microengine.text.encoding._HEAD_BYTES", 16)
    text = ("x" * 499 + "\n") * 40
    job.give("in.txt", text)
    write = Output.write

    def change_and_write(output, result):
        job.input.write_text(change(text))
        write(output, result)

    with monkeypatch.context() as patch:
        patch.setattr(Output, "write", change_and_write)
        assert job.run("--max-num-seqs", 1) == 2
    assert "changed while the job ran" in job.errors and cause in job.errors

    job.give("in.txt", text)
    assert job.run("--resume") == 0
    assert job.column("line") == list(range(1, 41))


def test_a_jobs_seed_gives_each_record_its_own_noise(job):
    job.give("in.txt", "the same\n" * 30)
    assert job.run() == 0
    texts = job.column("text")
    assert len(set(texts)) == 30

    job.cut(11)
    assert job.run("--resume") == 0
    assert job.column("text") == texts

    job.output.unlink()
    assert job.run("--seed", 2) == 0
    assert not set(job.column("text")) & set(texts)


def test_a_records_own_seed_is_used_as_it_is(job):
    batch_line = {"url": "/v1/completions", "body": {"prompt": "a"}}
    job.give("in.jsonl", json_lines({"prompt": "a", "seed": 5}, batch_line, batch_line))
    assert job.run() == 0
    assert job.column("text")[0] == sampled_text(job.model, "a", seed=5)
    first, second = (response["body"]["choices"] for response in job.column("response")[1:])
    assert first != second


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("in.csv", "\ufeffTitle;;\r\nID;Prompt;Seed\r\n;;\r\n7;a, b;x\r\n8;c;y\r\n"),
        ("in.tsv", "custom_id\tprompt\tSeed\n7\ta, b\tx\n8\tc\ty\n"),
    ],
)
def test_a_table_has_a_record_for_each_row(job, name, text):
    job.give("in.txt", "a, b\nc\n")
    assert job.run() == 0
    texts = job.column("text")

    job.output.unlink()
    job.give(name, text)
    assert job.run() == 0
    assert job.column("text") == texts
    assert job.column("custom_id") == ["7", "8"]
    assert job.column("extra") == [{"Seed": "x"}, {"Seed": "y"}]
    assert job.errors.count("the column Seed is only carried along") == 1


def test_extra_keys_are_carried_along_and_near_misses_are_not(job):
    extra = {"label": [1], "text": "t", "error": "e", "prompt_id": 3, "metadata": {"top_q": 1}}
    batch_line = {"url": "/v1/completions", "body": {"prompt": "a"}}
    records = [
        {"prompt": "a", "body": "b", **extra},
        batch_line | {"label": 2},
        {"prompt": "", "label": 3},
        {"prompt": "a", "top_q": 1},
        {"prompt": "a", "Temperature": 0},
        batch_line | {"temperature": 0},
    ]
    job.give("in.jsonl", json_lines(*records))
    assert job.run() == 1
    assert job.column("extra")[:3] == [{"body": "b", **extra}, {"label": 2}, {"label": 3}]

    errors = job.column("error")
    assert errors[:2] == [None, None]
    causes = ["empty", "did you mean 'top_", "did you mean 'temperature'", "'temperature'"]
    for error, cause in zip(errors[2:], causes, strict=True):
        assert cause in error["message"]


def piped(text):
    """Returns the end of a pipe from which the text can be read."""
    reader, writer = os.pipe()
    os.write(writer, text.encode())
    os.close(writer)
    return os.fdopen(reader, "rb")


def test_pipes_work_at_both_ends(job):
    reader, writer = os.pipe()
    with piped("id,prompt\n1,a\n2,b\n") as source, os.fdopen(reader, "rb") as output:
        job.input = Path(f"/dev/fd/{source.fileno()}")
        job.output = Path(f"/dev/fd/{writer}")
        assert job.run() == 0
        os.close(writer)
        assert [json.loads(line)["custom_id"] for line in output] == ["1", "2"]


@pytest.mark.parametrize(("text", "status"), [("a\nb\nc\n", 0), ("a\nb\n", 2)])
def test_a_job_resumes_from_a_pipe_that_holds_all_its_records(killed, text, status):
    with piped(text) as source:
        killed.input = Path(f"/dev/fd/{source.fileno()}")
        assert killed.run("--resume") == status
    assert killed.column("text") == (killed.texts if status == 0 else killed.texts[:1])
