"""The families that run on transformers' modules. test_families.py compares their replies."""

import logging
import shutil

import pytest
import torch
import transformers

import tiny_families
from family_cases import PARAMS, PROMPTS, assert_is_greedy
from helpers import REAL_MODEL, greedy, replies, reply
from microengine import Engine, InvalidInputError, ModelLoadError
from microengine.models.checkpoint import open_checkpoint
from microengine.models.hf import model as backend
from microengine.models.hf import packing
from microengine.startup import load as startup
from tiny_checkpoints import edit_json


@pytest.mark.slow
def test_real_gpt2():
    prompts, model = (
        ["The capital of France is", "a b a b a b a b"],
        tiny_families.load(open_checkpoint("gpt2", None).folder),
    )
    with Engine(
        "gpt2", dtype="float32", max_num_batched_tokens=6, block_size=4, num_speculative_tokens=3
    ) as engine:
        for _ in range(2):
            for result in engine.generate(prompts, PARAMS):
                assert_is_greedy(
                    model, result.outputs[0], input_ids=torch.tensor([result.prompt_token_ids])
                )
        assert engine.stats()["accepted_tokens"] and engine.stats()["cached_tokens"]
    with Engine("gpt2", num_speculative_tokens=8) as engine:
        assert len(reply(engine, [64] * 1021, greedy(9)).token_ids) == 3


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("gpt2", {}, "gpt2 has no native layers"),
        ("gemma4_edge", {"hidden_activation": "gelu"}, "its hidden_activation is 'gelu'"),
        ("qwen3_moe", {"hidden_act": "relu"}, "its hidden_act is 'relu'"),
        ("gemma3", {"hidden_activation": "gelu"}, "its hidden_activation is 'gelu'"),
        ("deepseek_v3", {"hidden_act": "relu"}, "its hidden_act is 'relu'"),
    ],
)
def test_what_the_native_layers_lack_takes_this_backend_and_says_why(
    family, tmp_path, caplog, name, changes, reason
):
    folder = shutil.copytree(family(name), tmp_path / "m")
    edit_json(folder / "config.json", **changes)
    with caplog.at_level(logging.INFO, "microengine"):
        engine = Engine(folder, dtype="float32")
    assert f"under transformers' modules, since {reason}" in caplog.text
    model = tiny_families.load(folder, attn_implementation="eager")
    assert_is_greedy(model, reply(engine, PROMPTS[0], PARAMS), input_ids=torch.tensor(PROMPTS[:1]))


@pytest.mark.parametrize(
    "changes",
    [
        {"hidden_act": "gelu"},
        {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
    ],
)
def test_a_llama_that_the_native_layers_lack_takes_this_backend(folder, changes):
    edit_json(folder / "config.json", **changes)
    engine = Engine(folder, dtype="float32")
    model = tiny_families.load(folder, attn_implementation="eager")
    assert_is_greedy(model, reply(engine, PROMPTS[0], PARAMS), input_ids=torch.tensor(PROMPTS[:1]))


def test_what_neither_path_can_run_is_refused(family, tmp_path):
    folder = shutil.copytree(family("qwen3_next"), tmp_path / "m")
    edit_json(folder / "config.json", hidden_act="relu")
    with pytest.raises(ModelLoadError, match=r"it has linear_attention layers.*relu"):
        Engine(folder)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("bloom", "bloom"),
        ("jamba", "it has linear_attention layers"),
        ("qwen2_moe", "sliding_window"),
    ],
)
def test_what_would_be_silently_wrong_is_refused(family, name, cause):
    with pytest.raises(ModelLoadError, match=f"{cause}"):
        Engine(family(name))


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_an_untested_family_must_match_its_plain_forward_pass(family, monkeypatch, quantization):
    Engine(family("cohere"), quantization=quantization).close()
    monkeypatch.setattr(
        backend.TransformersModel, "logits", lambda self, hidden: self._head(hidden)
    )
    with pytest.raises(ModelLoadError, match="off its plain forward pass"):
        Engine(family("cohere"), quantization=quantization)


def test_the_plain_forward_pass_does_not_share_our_matrix_kernels(family, monkeypatch):
    forward = packing._PackedLinear.forward
    monkeypatch.setattr(packing._PackedLinear, "forward", lambda self, x: 1.3 * forward(self, x))
    with pytest.raises(ModelLoadError, match="off its plain forward pass"):
        Engine(family("cohere"), quantization="int4")


@pytest.fixture
def ministral(tmp_path):
    """Real weights under an untested family's name."""
    folder = shutil.copytree(open_checkpoint(REAL_MODEL, None).folder, tmp_path / "m")
    edit_json(folder / "config.json", model_type="ministral", head_dim=64, sliding_window=4096)
    return folder


@pytest.mark.grid
@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_rounding_is_not_held_against_an_untested_family(ministral, monkeypatch, quantization):
    """The tolerance is one that int4 meets only once it stops rounding its inputs too."""
    monkeypatch.setattr(startup, "_ROUNDED_TOLERANCE", 0.03)
    with Engine(ministral, quantization=quantization) as engine:
        assert engine.internals.core.runner.model.path == "transformers"
        assert "Paris" in reply(engine, "The capital of France is", greedy(4)).text


def test_longrope_is_served_only_within_its_first_context(family, tmp_path):
    """The native layers lack its activation."""
    folder = shutil.copytree(family("phi3"), tmp_path / "m")
    rope = {
        "rope_type": "longrope",
        "rope_theta": 100.0,
        "short_factor": [1.5] * 8,
        "long_factor": [9.0] * 8,
    }
    edit_json(
        folder / "config.json",
        rope_parameters=rope | {"original_max_position_embeddings": 32},
        original_max_position_embeddings=32,
        hidden_act="relu",
    )
    engine, model = (
        Engine(folder, dtype="float32"),
        transformers.AutoModelForCausalLM.from_pretrained(folder),
    )
    assert engine.max_model_len == 32 and engine.internals.core.runner.model.path == "transformers"
    with pytest.raises(InvalidInputError, match="beyond the model's context of 32"):
        Engine(folder, max_model_len=33)
    for prompt, output in zip(PROMPTS, replies(engine, PROMPTS, PARAMS), strict=True):
        assert_is_greedy(model, output, input_ids=torch.tensor([prompt]))
