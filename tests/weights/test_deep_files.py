"""A file or a flag that is nested too deeply is bad input like any other."""

import json

import pytest

import tiny_loras
from microengine import Engine, ModelLoadError

DEEP = "[" * 100_000 + "]" * 100_000


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "generation_config.json",
        "hf_quant_config.json",
        "model.safetensors.index.json",
        "tokenizer.json",
        "tokenizer_config.json",
    ],
)
def test_a_models_files(folder, name):
    if "index" in name:
        (folder / "model.safetensors").unlink()
    (folder / name).write_text(f'{{"note": {DEEP}}}')
    cause = "cannot load the tokenizer" if "tokenizer" in name else f"{name}: it is nested too"
    with pytest.raises(ModelLoadError, match=cause):
        Engine(folder)


def test_an_adapters_config(tiny, tmp_path):
    adapter = tiny_loras.save(tiny(), tmp_path)
    (adapter / "adapter_config.json").write_text(f'{{"note": {DEEP}}}')
    for model, modules in [(adapter, None), (tiny(), {"tuned": adapter})]:
        with pytest.raises(ModelLoadError, match=r"adapter_config\.json: it is nested too deeply"):
            Engine(model, lora_modules=modules)


def test_a_config_file_and_a_flag(run, tmp_path):
    (tmp_path / "deep.toml").write_text(f"stop = {DEEP}")
    for arguments in (["--config", tmp_path / "deep.toml"], ["--logit-bias", DEEP]):
        status, _, errors = run("generate", *arguments)
        assert status == 2 and "nested too deeply" in errors and errors.count("\n") == 1


def test_a_jobs_manifest(run, tiny, tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "a", "max_tokens": 1}))
    job = ["generate", tiny(), "--input", tmp_path / "in.jsonl", "--output", tmp_path / "out"]
    assert run(*job)[0] == 0
    (tmp_path / "out.microengine-job").write_text(f'{{"options": {DEEP}}}')
    status, _, errors = run(*job, "--resume")
    assert status == 2 and "out.microengine-job is damaged" in errors
