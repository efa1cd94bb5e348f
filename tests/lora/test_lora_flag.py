"""Adapters on the command line."""

import json
import shutil

import pytest

from helpers import greedy
from microengine import Engine
from microengine.cli.jobs import run as job_run
from tiny_checkpoints import edit_json
from tiny_loras import reply

GREEDY = ["--temperature", 0, "--max-tokens", 8, "--ignore-eos"]


@pytest.fixture
def generate(run, tmp_path):
    """Runs a batch job on some records, and returns its status, its lines and its errors."""
    source = tmp_path / "in.jsonl"
    output = tmp_path / "out.jsonl"

    def generate(model, records, *flags):
        source.write_text("".join(json.dumps(record) + "\n" for record in records))
        files = ["--input", source, "--output", output]
        status, _, errors = run("generate", model, *files, *GREEDY, *flags)
        lines = output.read_text().splitlines() if output.exists() else []
        return status, list(map(json.loads, lines)), errors

    return generate


def test_a_records_model_chooses_its_adapter(generate, tiny, modules):
    folders = modules(tiny())
    with Engine(tiny(), lora_modules=folders) as engine:
        expected = [reply(engine, "abc", greedy(8), name).text for name in [*folders, None]]
    assert len(set(expected)) == 4

    flags = ["--lora-modules", f"all={folders['all']}", f"narrow={folders['narrow']}"]
    flags += ["--lora-modules", json.dumps({"name": "wide", "path": str(folders["wide"])})]
    records = [{"prompt": "abc", "model": name} for name in [*folders, None, "misspelt"]]
    records.append({"url": "/v1/completions", "body": records[0]})
    _, (*plain, misspelt, batch_line), _ = generate(tiny(), records, *flags)
    assert [line["text"] for line in plain] == expected
    assert "'misspelt' is not served here" in misspelt["error"]["message"]
    assert batch_line["response"]["body"]["choices"][0]["text"] == expected[0]


@pytest.mark.parametrize(
    ("command", "values", "cause"),
    [
        ("generate", ["folder"], "expected NAME=PATH"),
        ("generate", ["a=x", "a=y"], "'a' is given twice"),
        ("generate", ['{"name": "a"}'], "path"),
        ("chat", ["a=x"], "give the adapter as the model"),
    ],
)
def test_a_bad_flag_is_refused(run, tiny, command, values, cause):
    status, _, errors = run(command, tiny(), "--lora-modules", *values)
    assert status == 2
    assert cause in errors


@pytest.mark.parametrize("as_model", [False, True])
def test_a_resumed_job_knows_its_adapter_by_content(
    generate, tiny, lora, adapter, tmp_path, monkeypatch, as_model
):
    def run_with(folder, *flags):
        if as_model:
            return generate(folder, ["abc"], *flags)
        records = [{"prompt": "abc", "model": "tuned"}]
        return generate(tiny(), records, "--lora-modules", f"tuned={folder}", *flags)

    status, (line,), _ = run_with(adapter)
    assert status == 0
    with Engine(adapter) as engine:
        assert line["text"] == reply(engine, "abc", greedy(8), None).text
    assert run_with(shutil.copytree(adapter, tmp_path / "moved"), "--resume")[:2] == (0, [line])

    monkeypatch.setattr(job_run, "ServingEngine", lambda config: pytest.fail("a model loaded"))
    status, _, errors = run_with(lora(tiny(), seed=1), "--resume")
    assert status == 2
    assert "adapter_model.safetensors of the adapter" in errors
    edit_json(adapter / "adapter_config.json", lora_alpha=9)
    status, _, errors = run_with(adapter, "--resume")
    assert status == 2
    assert "adapter_config.json of the adapter" in errors
