"""Adapters that PEFT wrote give PEFT's own logprobs, in float32."""

import pytest
import torch

import tiny_loras
from helpers import ALL_KERNELS, greedy, random_prompts
from microengine import Engine
from on_demand import tiny_gguf, tiny_schemes
from tiny_loras import ATTENTION, MLP, reply

TOLERANCE = 1e-3
(PROMPT,) = random_prompts([19])
PARAMS = greedy(6, logprobs=0, prompt_logprobs=0)

SETTINGS = {
    "rank 1": {"r": 1},
    "rank 7": {"r": 7, "lora_alpha": 3},
    "rank 16": {"r": 16, "lora_alpha": 32},
    "a rank above the width": {"r": 96, "lora_alpha": 96},
    "PEFT's choice of targets": {"target_modules": None},
    "all-linear": {"target_modules": "all-linear"},
    "the middle of a fused matrix": {"target_modules": ["k_proj"]},
    "half of a gated matrix": {"target_modules": ["up_proj"]},
    "the output layer": {"target_modules": ["o_proj", "lm_head"]},
    "a pattern of targets": {"target_modules": r".*\.1\.(self_attn\.[qv]|mlp\.gate)_proj"},
    "excluded modules": {"exclude_modules": ["model.layers.0.mlp.up_proj", "k_proj"]},
    "one layer": {"layers_to_transform": [1], "layers_pattern": "layers"},
    "rsLoRA": {"r": 16, "use_rslora": True},
    "rank and alpha patterns": {
        "rank_pattern": {"q_proj": 9, r"1\.self_attn\.v_proj": 2, "^model.layers.0.mlp.up_proj": 6},
        "alpha_pattern": {"down_proj": 3, "k_proj": 20},
    },
    "rsLoRA with patterns": {"use_rslora": True, "rank_pattern": {"gate_proj": 12}},
    "dropout": {"lora_dropout": 0.5, "task_type": "CAUSAL_LM"},
}

DELTA_NET = ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"]
LATENT = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
FAMILY_TARGETS = {
    "qwen3_moe": ATTENTION,
    "mixtral": ATTENTION,
    "gpt_oss": ATTENTION,
    "gemma2": ATTENTION + MLP,
    "gemma3": ATTENTION + MLP,
    "gemma3_with_vision": r".*language_model.*_proj",
    "gemma4": r".*language_model.*\.(self_attn|mlp)\.\w+_proj",
    "deepseek_v3": LATENT + [f"shared_experts.{name}" for name in MLP],
    "qwen3_next": [*ATTENTION, "in_proj_qkvz", "in_proj_ba", "out_proj", "shared_expert_gate"],
    "qwen3_5": ATTENTION + MLP + DELTA_NET,
    "qwen2_5_omni": r".*(?<!audio_tower)\.layers\..*_proj",
    "granite": ATTENTION + MLP,
    "granitemoe": ATTENTION,
    "granite4": "all-linear",
    "granite4_moe": [*ATTENTION, "shared_mlp.input_linear", "shared_mlp.output_linear"],
    "smollm3": ATTENTION + MLP,
    "phi3": ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"],
    "olmo3": ATTENTION + MLP,
    "glm4_moe": ATTENTION + [f"shared_experts.{name}" for name in MLP],
    "glm4_moe_lite": LATENT,
    "ministral3": r".*language_model.*_proj",
    "gemma4_unified": ATTENTION + MLP,
    "gemma4_edge": "all-linear",
    "lfm2": "all-linear",
    "lfm3": "all-linear",
    "granite4_h": [*ATTENTION, "in_proj", "shared_mlp.input_linear"],
    "nemotron_h_dense": [*ATTENTION, "in_proj", "up_proj", "down_proj"],
    "qwen4": r".*language_model.*(_proj\w*|_weight\w*)",
    "qwen4_exp": [*ATTENTION, "key_proj", "value_proj"],
}


def gaps(output, base, adapter):
    """Returns how far each logprob of the prompt and of the reply is from PEFT's."""
    token_ids = PROMPT + output.token_ids
    table = tiny_loras.logprobs(base, adapter, token_ids)
    expected = table[range(len(token_ids) - 1), token_ids[1:]]
    entries = output.prompt_logprobs[1:] + output.logprobs
    return (torch.tensor([entry.logprob for entry in entries]) - expected).abs()


def assert_matches(base, adapter, model=None, **options):
    """`model` holds the weights of `base` in another format."""
    options = {"dtype": "float32", "lora_modules": {"tuned": adapter}} | options
    with Engine(model or base, **options) as engine:
        output = reply(engine, PROMPT, PARAMS, "tuned")
    assert gaps(output, base, adapter).max() < TOLERANCE
    assert gaps(output, base, None).max() > 20 * TOLERANCE  # or a lost adapter would pass


@pytest.mark.parametrize("name", SETTINGS)
def test_each_setting(tiny, lora, name):
    assert_matches(tiny(), lora(tiny(), **SETTINGS[name]))


@pytest.mark.parametrize("kernels", ALL_KERNELS)
def test_odd_sizes_with_biases_on_every_cpu(tiny, lora, kernels):
    base = tiny("odd_sizes")
    assert_matches(base, lora(base, r=5), cpu_kernels=kernels)


def test_a_tied_output_layer_changes_without_the_embedding(tiny, lora):
    base = tiny("linear_rope")
    assert_matches(base, lora(base, target_modules=["lm_head"]))


@pytest.mark.grid
@pytest.mark.parametrize("name", FAMILY_TARGETS)
def test_each_family(family, lora, name):
    base = family(name)
    assert_matches(base, lora(base, target_modules=FAMILY_TARGETS[name]))


def test_an_encoder_that_was_targeted_but_not_trained_is_left_out(family, tmp_path):
    base = family("gemma3_with_vision")
    adapter = tiny_loras.save(base, tmp_path, target_modules=["q_proj", "v_proj"])

    def untrained(tensors):
        names = [name for name in tensors if "vision" in name and "lora_B" in name]
        assert names
        return tensors | {name: torch.zeros_like(tensors[name]) for name in names}

    tiny_loras.edit_tensors(adapter, untrained)
    assert_matches(base, adapter)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_an_adapter_that_is_stored_in_16_bits(tiny, adapter, dtype):
    tiny_loras.edit_tensors(adapter, lambda tensors: {k: v.to(dtype) for k, v in tensors.items()})
    assert_matches(tiny(), adapter)


def test_a_gguf_file_takes_the_adapter_of_its_source(tiny, lora, tmp_path):
    """GGUF stores a Llama's queries and keys in another order."""
    assert_matches(tiny(), lora(tiny()), tiny_gguf.write(tiny(), tmp_path / "model.gguf"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_weights_stay_close(tiny, lora, dtype):
    assert_stays_close(tiny(), lora(tiny()), tiny(), dtype=dtype)


def test_quantized_weights_stay_close(tiny, lora, tmp_path):
    assert_stays_close(tiny(), lora(tiny()), tiny(), quantization="int8")
    assert_stays_close(tiny(), lora(tiny()), tiny_gguf.write(tiny(), tmp_path / "m.gguf", ["Q8_0"]))
    assert_stays_close(tiny(), lora(tiny()), tiny_schemes.compress(tiny(), tmp_path / "m", "W8A8"))


def assert_stays_close(base, adapter, model, **options):
    """With the adapter, rounding costs about what it costs without."""
    with Engine(model, lora_modules={"tuned": adapter}, **options) as engine:
        tuned = reply(engine, PROMPT, PARAMS, "tuned")
        plain = reply(engine, PROMPT, PARAMS, None)
    allowed = 3 * gaps(plain, base, None).mean()
    assert gaps(tuned, base, adapter).mean() < allowed < gaps(tuned, base, None).mean() / 3


@pytest.mark.slow
def test_the_triton_kernels(tiny, lora, interpreted_engine):
    assert_matches(tiny(), lora(tiny()), speculation="off")


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"enforce_eager": True}, {"exact": False}], ids=str)
def test_a_card(tiny, lora, options):
    assert_matches(tiny(), lora(tiny(), r=20), device="cuda", **options)
