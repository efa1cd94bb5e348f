"""A config's settings are applied, or the model is refused by their names."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny_families
from family_cases import PARAMS, PROMPTS, assert_is_greedy
from helpers import greedy, random_prompts, replies, reply
from microengine import Engine, InvalidInputError, ModelLoadError
from tiny_checkpoints import edit_json
from tiny_families import LONGROPE_CONTEXT
from tiny_schemes import AWQ, as_awq, rewrite


def changed(source, tmp_path, **changes):
    """Copies a checkpoint with other settings for its decoder."""
    folder = shutil.copytree(source, tmp_path / "changed")
    text = json.loads((folder / "config.json").read_text()).get("text_config")
    edit_json(folder / "config.json", **{"text_config": text | changes} if text else changes)
    return folder


def test_longrope_keeps_its_original_context_and_short_factors_by_default(family):
    model = tiny_families.load(family("phi4_mini"), attn_implementation="eager")
    for limit in (None, LONGROPE_CONTEXT):
        with Engine(family("phi4_mini"), dtype="float32", max_model_len=limit) as engine:
            assert engine.max_model_len == LONGROPE_CONTEXT
            output = reply(engine, PROMPTS[0], PARAMS)
        assert_is_greedy(model, output, input_ids=torch.tensor(PROMPTS[:1]))


@torch.no_grad()
def test_a_larger_max_model_len_takes_the_long_factors_throughout(family):
    """transformers takes them for all of a long text, and so for the short one that starts it."""
    (long,) = random_prompts([2 * LONGROPE_CONTEXT])
    model = tiny_families.load(family("phi4_mini"), attn_implementation="eager")
    expected = model(torch.tensor([long])).logits[0].log_softmax(-1)[range(len(long) - 1), long[1:]]
    params = greedy(1, prompt_logprobs=0)
    with Engine(family("phi4_mini"), dtype="float32", max_model_len=2048) as engine:
        assert engine.max_model_len == 2048
        for prompt in (long[:9], long):
            entries = engine.generate(prompt, params)[0].prompt_logprobs[1:]
            ours = torch.tensor([entry.logprob for entry in entries])
            torch.testing.assert_close(ours, expected[: len(ours)], atol=1e-3, rtol=0)
        alone = reply(engine, long[:9], greedy(9, logprobs=0))
        assert replies(engine, [long[:9], long], greedy(9, logprobs=0))[0] == alone
    with pytest.raises(InvalidInputError, match="beyond the model's context of 2048"):
        Engine(family("phi4_mini"), max_model_len=2049)


@pytest.mark.parametrize(("name", "kind"), [("granite4_h", "mamba"), ("lfm2", "conv")])
def test_a_model_with_no_attention_is_refused_before_its_weights_are_read(
    family, tmp_path, name, kind
):
    folder = changed(family(name), tmp_path, layer_types=[kind] * 3)
    (folder / "model.safetensors").unlink()
    with pytest.raises(ModelLoadError, match="not supported: none of its layers has attention"):
        Engine(folder)


ROPE = {"rope_type": "default", "rope_theta": 100.0}
LONGROPE = ROPE | {"rope_type": "longrope", "original_max_position_embeddings": 32, "factor": 2.0}


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("granite", {"residual_multiplier": 0}, "residual_multiplier is 0"),
        ("granitemoe", {"logits_scaling": None}, "logits_scaling is None"),
        ("granitemoe", {"num_local_experts": 4}, "router.layer.weight .* has shape"),
        ("granite4", {"shared_intermediate_size": 64}, "input_linear.weight .* has shape"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers must have an entry for each"),
        ("phi3", {"num_key_value_heads": 4}, "qkv_proj.weight .* has shape"),
        ("olmo2", {"head_dim": 8}, "q_proj.* has shape"),
        ("mistral_small3", {"hidden_act": "relu"}, "not supported: its hidden_act is 'relu'"),
        ("ministral3", {"rope_parameters": ROPE}, "must have llama_4_scaling_beta"),
        (
            "smollm3",
            {"rope_parameters": LONGROPE | {"short_factor": [1] * 8, "long_factor": [2]}},
            "long_factor must hold 8 positive numbers",
        ),
    ],
)
def test_a_setting_that_cannot_hold_is_named(family, tmp_path, name, changes, cause):
    with pytest.raises(ModelLoadError, match=cause):
        Engine(changed(family(name), tmp_path, **changes))


@pytest.mark.parametrize(
    ("name", "changes", "tensor"),
    [
        ("phi3", {"num_hidden_layers": 1}, "model.layers.1."),
        ("mistral_small3", {"num_hidden_layers": 1}, "model.layers.1."),
        ("deepseek_v3", {"num_hidden_layers": 1}, "model.layers.1."),  # its MTP head is the next
        ("deepseek_v3", {"num_hidden_layers": 1, "hidden_act": "relu"}, "model.layers.1."),
        (
            "gemma3_with_vision",
            {
                "num_hidden_layers": 1,
                "layer_types": ["full_attention"],
                "hidden_activation": "gelu",
            },
            "model.layers.1.",
        ),
        ("gpt_neox", {"num_hidden_layers": 1}, "gpt_neox.layers.1."),
        ("gpt2", {"n_layer": 1}, "transformer.h.1."),
    ],
)
def test_weights_for_two_layers_under_a_config_of_one(family, tmp_path, name, changes, tensor):
    with pytest.raises(ModelLoadError, match=rf"^{tensor}.* is in no layer of the model.* only 1$"):
        Engine(changed(family(name), tmp_path, **changes))


def test_the_same_for_quantised_weights(tiny, tmp_path):
    folder = rewrite(tiny(), tmp_path / "m", as_awq, AWQ)
    with pytest.raises(ModelLoadError, match=r"model.layers.1.* is in no layer of the model"):
        Engine(changed(folder, tmp_path, num_hidden_layers=1))


def test_the_same_for_weights_that_were_saved_without_their_prefix(family, tmp_path):
    folder = changed(family("gpt2"), tmp_path, n_layer=1)
    tensors = load_file(family("gpt2") / "model.safetensors")
    bare = {name.removeprefix("transformer."): each for name, each in tensors.items()}
    save_file(bare, folder / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(ModelLoadError, match=r"^h.1.* is in no layer of the model"):
        Engine(folder)
