"""An adapter is applied whole, or is refused with a message that names the cause."""

import pytest
import torch

import tiny_loras
from helpers import greedy
from microengine import Engine, ModelLoadError
from tiny_checkpoints import edit_json
from tiny_loras import edit_tensors, reply

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
DOWN = f"{QUERY}.lora_A.weight"
UP = f"{QUERY}.lora_B.weight"


@pytest.fixture(scope="module")
def assert_refused(tiny, lora):
    """Tries to replace a loaded adapter, which must then work as before."""
    with Engine(tiny(), lora_modules={"tuned": lora(tiny())}, dtype="float16") as engine:
        expected = reply(engine, [1, 2], greedy(3, logprobs=0), "tuned")

        def assert_refused(adapter, cause):
            with pytest.raises(ModelLoadError, match=cause) as raised:
                engine.load_lora("tuned", adapter)
            assert "\n" not in str(raised.value)
            assert reply(engine, [1, 2], greedy(3, logprobs=0), "tuned") == expected

        yield assert_refused


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "use_dora=True.*DoRA cannot be applied"),
        ({"lora_bias": True}, "lora_bias=True"),
        ({"bias": "all"}, "bias='all'"),
        ({"modules_to_save": ["input_layernorm"]}, "input_layernorm.weight, which is no part"),
        ({"num_added": 2}, "an adapter that adds tokens must be given as the model"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [1], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens"),
        ({"init_lora_weights": "pissa"}, "'pissa'.*changes the base model's weights"),
        ({"init_lora_weights": "olora"}, "'olora'.*changes the base model's weights"),
    ],
    ids=str,
)
def test_features_as_peft_writes_them(assert_refused, tiny, lora, settings, cause):
    assert_refused(lora(tiny(), **settings), cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3'.*only LORA"),
        ({"peft_type": None}, "peft_type=None"),
        ({"task_type": "SEQ_CLS"}, "task_type='SEQ_CLS'"),
        ({"use_qalora": True}, "use_qalora"),
        ({"use_bdlora": {"nblocks": 2}}, "use_bdlora"),
        ({"arrow_config": {"top_k": 3}}, "arrow_config"),
        ({"init_lora_weights": "loftq"}, "'loftq'"),
        ({"init_lora_weights": "corda"}, "'corda'"),
        ({"use_a_later_feature": 2}, "use_a_later_feature=2"),
        ({"r": 0}, r"invalid config.*\$\.r"),
        ({"r": 5}, r"shape \[4, 128\], but this model and a rank of 5 imply \[5, 128\]"),
        ({"lora_alpha": "8"}, "invalid config.*lora_alpha"),
        ({"lora_alpha": 1e300}, "lora_alpha.*not finite"),
        ({"rank_pattern": {"(": 4}}, r"invalid pattern '\('"),
        ({"target_modules": ["q_proj"]}, "down_proj, which its config does not target"),
    ],
    ids=str,
)
def test_configs(assert_refused, adapter, changes, cause):
    edit_json(adapter / "adapter_config.json", **changes)
    assert_refused(adapter, cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({UP: None}, "no lora_B for model.layers.0.self_attn.q_proj"),
        ({UP: None, DOWN: None}, "no factors for model.layers.0.self_attn.q_proj"),
        ({UP: torch.zeros(32, 4)}, r"lora_B.*shape \[32, 4\]"),
        ({UP: torch.full((64, 4), torch.nan)}, "lora_B.*not finite"),
        ({UP: torch.full((64, 4), 1e6)}, "lora_B.*not finite in torch.float16"),
        ({UP: torch.zeros(64, 4, dtype=torch.int8)}, "as torch.int8"),
        ({f"{QUERY}.lora_magnitude_vector": torch.ones(64)}, "lora_magnitude_vector"),
        ({"base_model.model.lm_head.weight": torch.full((259, 64), 1e6)}, "not finite"),
        (
            {name.replace(".0.", ".2."): torch.zeros(4, 4) for name in (DOWN, UP)},
            "layers.2.self_attn.q_proj, which is no linear layer",
        ),
    ],
)
def test_tensors(assert_refused, adapter, changes, cause):
    def changed(tensors):
        return {name: each for name, each in (tensors | changes).items() if each is not None}

    edit_tensors(adapter, changed)
    assert_refused(adapter, cause)


def test_files(assert_refused, adapter):
    weights = adapter / "adapter_model.safetensors"
    config = adapter / "adapter_config.json"
    assert_refused(weights, "is a file: give the folder")
    weights.write_bytes(weights.read_bytes()[:-9])
    assert_refused(adapter, "unreadable adapter_model.safetensors")
    config.write_text("{")
    assert_refused(adapter, "adapter_config.json")
    weights.rename(adapter / "adapter_model.bin")
    assert_refused(adapter, "only pickled weights")
    config.unlink()
    assert_refused(adapter, "has no adapter_config.json")
    assert_refused(adapter / "absent", "absent")


def test_an_adapter_of_another_model(assert_refused, tiny, lora):
    assert_refused(lora(tiny("qwen3")), "but this model and a rank of 4 imply")


@pytest.mark.parametrize(
    ("name", "targets", "cause"),
    [
        ("deepseek_v3", ["kv_b_proj"], "kv_b_proj, but latent attention folds"),
        ("gemma3_with_vision", ["q_proj"], "vision.*no linear layer of this model's decoder"),
        ("gpt_neox", ["query_key_value"], "runs on transformers' layers"),
    ],
)
def test_layers_that_take_no_adapter(family, tmp_path, name, targets, cause):
    adapter = tiny_loras.save(family(name), tmp_path, target_modules=targets)
    with pytest.raises(ModelLoadError, match=cause):
        Engine(family(name), lora_modules={"tuned": adapter})


def test_an_adapter_cannot_be_the_draft_model(tiny, adapter):
    with pytest.raises(ModelLoadError, match=r"draft_model=.* is a LoRA adapter"):
        Engine(tiny(), draft_model=adapter)
