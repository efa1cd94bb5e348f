"""Loading a model from a folder."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from helpers import assert_load_refused, greedy, reply
from microengine import Engine, InvalidInputError
from microengine.startup import memory
from tiny_checkpoints import edit_json


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised by hqq"),
        ({"model_type": "vit"}, "no causal language model for its model_type 'vit'"),
        ({"model_type": None}, "model_type None"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_size": "wide"}, "invalid config.json"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"intermediate_size": 100}, r"has shape \[128, 64\], but config.json implies \[100, 64\]"),
        ({"eos_token_id": "x"}, "eos_token_id"),
    ],
)
def test_configs_that_are_refused(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    assert_load_refused(folder, cause)


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "tokenizer.json", "model.safetensors"]
)
@pytest.mark.parametrize("kept", [0, 0.01, 0.9])
def test_a_truncated_file(folder, name, kept):
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[: int(len(content) * kept)])
    assert_load_refused(
        folder,
        {"tokenizer.json": "tokenizer", "model.safetensors": "model.safetensors is truncated"}.get(
            name, name
        ),
    )


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file(folder, name):
    (folder / name).unlink()
    assert_load_refused(folder, f"has no {name}")


@pytest.mark.parametrize(
    ("name", "cause"), [("model.Q4.gguf", "GGUF"), ("pytorch_model.bin", "only pickled weights")]
)
def test_weights_in_another_format(folder, name, cause):
    (folder / "model.safetensors").rename(folder / name)
    assert_load_refused(folder, cause)


def test_paths_that_are_not_a_model_folder(folder):
    assert_load_refused(folder / "model.gguf", "there is no file")
    assert_load_refused(f"{folder}:Q4_K_M", "has no GGUF file")
    assert_load_refused(folder / "model.safetensors", "give the folder")
    assert_load_refused(folder / "absent", "neither a folder nor a hub name")


def test_fp8_weights_that_the_config_does_not_declare(folder):
    weights, name = load_file(folder / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    save_file(weights | {name: weights[name].to(torch.float8_e4m3fn)}, folder / "model.safetensors")
    assert_load_refused(folder, "FP8")


def test_a_bad_generation_config(folder):
    edit_json(folder / "generation_config.json", top_p=7)
    assert_load_refused(folder, "generation_config.json: top_p=7")


def test_configs_saved_by_a_windows_editor(folder, tiny):
    for name, encoding in [("config.json", "utf-8-sig"), ("generation_config.json", "utf-16")]:
        (folder / name).write_text((folder / name).read_text(), encoding=encoding, newline="\r\n")
    assert reply(Engine(folder), "abc", greedy(5)) == reply(Engine(tiny()), "abc", greedy(5))


def test_the_older_spelling_of_rope_scaling(folder, tiny):
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    (folder / "config.json").write_text(
        json.dumps(config | {"rope_theta": 100, "rope_scaling": scaling})
    )
    params = greedy(5, logprobs=0)
    assert reply(Engine(folder), "abcdef", params) == reply(Engine(tiny("yarn")), "abcdef", params)


def test_the_pool_follows_free_memory(tiny, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 4608 * 400)  # a block is 4608 bytes
    assert Engine(tiny()).stats()["total_blocks"] == 200
    monkeypatch.setattr(memory, "available_memory", lambda: 100_000)
    with pytest.raises(
        InvalidInputError, match=r"weights take 0\.4 MiB, but cpu has 0\.1 MiB free"
    ):
        Engine(tiny())


def test_an_infinity_as_transformers_writes_it(folder):
    edit_json(folder / "config.json", time_step_limit=[0.0, {"__float__": "Infinity"}])
    assert reply(Engine(folder), "abc", greedy(1)).finish_reason == "length"
