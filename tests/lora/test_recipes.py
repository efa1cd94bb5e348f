"""What the usual training recipes save gives PEFT's logprobs, and leaves the base as it was."""

import gc

import pytest
import torch

import tiny_loras
from helpers import ALL_KERNELS, greedy, random_prompts
from microengine import Engine
from tiny_checkpoints import edit_json
from tiny_loras import ATTENTION, MLP, edit_tensors, replies, reply

PROMPT = [3, 5, *random_prompts([15])[0], 5]
PARAMS = greedy(4, logprobs=0, prompt_logprobs=0)
TIED, UNTIED = "linear_rope", "llama"
TABLES = {
    "both whole": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "the embedding whole": {"modules_to_save": ["embed_tokens"]},
    "the output layer whole": {"modules_to_save": ["lm_head"]},
    "some tokens": {"trainable_token_indices": [5, 3, 200]},
    "tokens and LoRA": {"trainable_token_indices": [3], "target_modules": ["q_proj", "lm_head"]},
    "LoRA on the embedding": {"target_modules": ["embed_tokens", "q_proj"]},
}


def assert_is_pefts(output, base, adapter, prompt=PROMPT, num_added=0):
    token_ids = prompt + output.token_ids
    table = tiny_loras.logprobs(base, adapter, token_ids, num_added)
    expected = table[range(len(token_ids) - 1), token_ids[1:]]
    found = [entry.logprob for entry in output.prompt_logprobs[1:] + output.logprobs]
    assert (torch.tensor(found) - expected).abs().max() < 1e-3


def check(base, adapter, is_exact=True, **options):
    with Engine(base, dtype="float32", **options) as engine:
        plain = reply(engine, PROMPT, PARAMS, None)
        engine.load_lora("tuned", adapter)
        alone = reply(engine, PROMPT, PARAMS, "tuned")
        mixed = replies(engine, [PROMPT] * 3, PARAMS, [None, "tuned", None])
    assert_is_pefts(mixed[1], base, adapter)
    assert alone.prompt_logprobs != plain.prompt_logprobs
    assert mixed == [plain, alone, plain] or not is_exact
    assert_is_pefts(mixed[0], base, None)


@pytest.mark.parametrize("kind", [TIED, UNTIED])
@pytest.mark.parametrize("name", TABLES)
def test_trained_tables(tiny, tmp_path, kind, name):
    check(tiny(kind), tiny_loras.save(tiny(kind), tmp_path, **TABLES[name]))


def test_tokens_of_each_table(tiny, tmp_path):
    indices = {"embed_tokens": [3], "lm_head": [5, 9]}
    check(tiny(), tiny_loras.save(tiny(), tmp_path, trainable_token_indices=indices))


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_next", "mixtral", "deepseek_v3"])
def test_the_usual_seven_targets_reach_the_experts(family, tmp_path, name):
    targets = ["o_proj", *MLP] if name == "deepseek_v3" else ATTENTION + MLP
    stacks = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    settings = stacks if name in ("qwen3_next", "mixtral") else {}
    adapter = tiny_loras.save(family(name), tmp_path, target_modules=targets, **settings)
    assert b"experts.base_layer.lora_A" in (adapter / "adapter_model.safetensors").read_bytes()
    check(family(name), adapter)


@pytest.mark.parametrize("stack", ["gate_up_proj", "down_proj"])
def test_one_stack_that_is_stored_transposed(family, tmp_path, stack):
    settings = {"target_modules": [], "target_parameters": [f"experts.{stack}"]}
    check(family("gpt_oss"), tiny_loras.save(family("gpt_oss"), tmp_path, **settings))


@pytest.fixture
def everything(family, tmp_path):
    base = family("qwen3_moe")
    return base, tiny_loras.save(base, tmp_path, **TABLES["both whole"])


@pytest.mark.parametrize("kernels", ALL_KERNELS)
def test_on_each_set_of_kernels(everything, kernels):
    check(*everything, is_exact=kernels != "reference", cpu_kernels=kernels)


@pytest.mark.slow
def test_on_triton(everything, interpreted_engine):
    check(*everything, max_model_len=32)


@pytest.mark.slow
def test_on_two_ranks(everything):
    check(*everything, tensor_parallel_size=2)


def test_a_slot_forgets_the_embeddings_of_its_last_adapter(tiny, tmp_path):
    first = tiny_loras.save(tiny(), tmp_path / "first", **TABLES["both whole"])
    second = tiny_loras.save(tiny(), tmp_path / "second")
    with Engine(tiny(), dtype="float32", lora_modules={"first": first}) as engine:
        engine.unload_lora("first")
        gc.collect()
        engine.load_lora("second", second)
        assert_is_pefts(reply(engine, PROMPT, PARAMS, "second"), tiny(), second)


@pytest.mark.parametrize("kind", [TIED, UNTIED])
@pytest.mark.parametrize(
    "settings", [{}, TABLES["both whole"], {"trainable_token_indices": [259, 260]}], ids=str
)
def test_added_tokens_with_the_adapter_as_the_model(tiny, tmp_path, kind, settings):
    adapter = tiny_loras.save(tiny(kind), tmp_path, num_added=2, **settings)
    tokenizer = tiny_loras.tokenizer_with(tiny(kind), ["<a>", "<b>"])
    tokenizer.save_pretrained(adapter)
    with Engine(adapter, dtype="float32") as engine:
        (result,) = engine.generate("x<a>y<b>", PARAMS)
    assert result.prompt_token_ids[1::2] == [259, 260]
    assert_is_pefts(result.outputs[0], tiny(kind), adapter, result.prompt_token_ids, num_added=2)


def test_a_trainers_note_and_the_adapters_name_in_its_keys(tiny, tmp_path):
    adapter = tiny_loras.save(tiny(), tmp_path)
    with Engine(adapter, dtype="float32") as engine:
        expected = reply(engine, PROMPT, PARAMS, None)
    edit_json(adapter / "adapter_config.json", unsloth_training_method="lora", unsloth_fixed=True)
    edit_tensors(
        adapter, lambda old: {k.replace(".weight", ".default.weight"): v for k, v in old.items()}
    )
    with Engine(adapter, dtype="float32") as engine:
        assert reply(engine, PROMPT, PARAMS, None) == expected
