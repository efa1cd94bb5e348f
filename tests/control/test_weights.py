"""New weights give the bits of a new engine on them, and bad ones change nothing."""

import asyncio
import itertools
import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

import tiny_families
from helpers import count_steps, greedy, is_idle, random_prompts, replies, reply
from microengine import AsyncEngine, Engine, InvalidInputError, SamplingParams
from microengine.control import offload
from microengine.control.config import require_same_config
from microengine.models.checkpoint import open_checkpoint
from tiny_checkpoints import edit_json, rope

PROMPTS = random_prompts([5, 40, 70])
SCORED = SamplingParams(max_tokens=8, seed=1, logprobs=2, ignore_eos=True)
MTP = {"speculation": "mtp", "num_speculative_tokens": 2}
# DeepSeek's files repeat the model's tables for its MTP head. No layer reads those copies.
HEADS_COPIES = re.compile(r"layers\.\d+\.(embed_tokens|shared_head\.head)")


def answers(engine):
    return replies(engine, PROMPTS, SCORED)


def fresh(model, **options):
    with Engine(model, **options) as engine:
        return answers(engine)


def trained(model, out, only=lambda name: True):
    """Copies a checkpoint with its tensors moved a little, and returns those that moved."""
    shutil.copytree(model, out)
    tensors = load_file(model / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    moved = {
        name: (tensor * (1 + 0.2 * torch.randn(tensor.shape, generator=generator))).to(tensor.dtype)
        for name, tensor in tensors.items()
        if only(name) and "layer_scalar" not in name
    }
    save_file(tensors | moved, out / "model.safetensors", metadata={"format": "pt"})
    return moved


@pytest.mark.grid
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("llama", {"dtype": "bfloat16"}),
        ("llama", {"dtype": "float16", "cpu_kernels": "reference"}),
        ("llama", {"dtype": "bfloat16", "quantization": "int8"}),
        ("llama", {"dtype": "bfloat16", "quantization": "int4"}),
        ("llama", {"quantization": "int4", "cpu_kernels": "reference", "speculation": "off"}),
        ("mixtral", {"dtype": "bfloat16"}),
        ("gpt_oss", {}),
        ("gemma4", {}),
        ("deepseek_v3", MTP),
        ("qwen3_next", MTP),
        ("qwen3_next", MTP | {"tensor_parallel_size": 2}),
        ("gpt_oss", {"tensor_parallel_size": 2}),
    ],
)
def test_updated_weights_give_the_bits_of_a_new_engine(tiny, family, tmp_path, name, options):
    model = tiny() if name == "llama" else family(name)
    moved = trained(model, tmp_path / "new")
    expected = fresh(tmp_path / "new", **options)
    with Engine(model, **options) as engine:
        before = answers(engine)  # which also fills the prefix cache
        engine.update_weights(pair for pair in moved.items() if not HEADS_COPIES.search(pair[0]))
        assert answers(engine) == expected != before
        engine.update_weights(model)
        assert answers(engine) == before


@pytest.mark.parametrize("name", ["mixtral", "qwen3_next", "deepseek_v3"])
def test_a_trainer_may_give_its_own_tensors_one_at_a_time(family, tmp_path, name):
    """In memory, transformers has other names and layouts for experts than in its files."""
    trained(family(name), tmp_path / "new")
    with Engine(family(name)) as engine:
        for pair in tiny_families.load(tmp_path / "new").state_dict().items():
            engine.update_weights([pair])
        assert answers(engine) == fresh(tmp_path / "new")


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_a_part_of_a_fused_matrix_changes_alone(tiny, tmp_path, kernels):
    model = tiny("qwen2")
    moved = trained(model, tmp_path / "new", lambda name: "v_proj" in name or "up_proj" in name)
    save_file(moved, tmp_path / "some.safetensors")
    with Engine(model, cpu_kernels=kernels) as engine:
        engine.update_weights(tmp_path / "some.safetensors")
        assert answers(engine) == fresh(tmp_path / "new", cpu_kernels=kernels)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_the_layouts_of_a_card_are_rewritten_too(interpreted_engine, tiny, family, tmp_path, name):
    model = tiny() if name == "llama" else family(name)
    trained(model, tmp_path / "new")
    short = greedy(1, logprobs=2)
    with Engine(model) as engine, Engine(tmp_path / "new") as new:
        assert engine.internals.core.runner.model.backend.name == "triton"
        engine.update_weights(tmp_path / "new")
        assert reply(engine, [1, 2, 3], short) == reply(new, [1, 2, 3], short)


def test_tied_tables_take_either_name_but_must_agree(tiny, tmp_path):
    model = tiny(tie_word_embeddings=True)
    (table,) = trained(model, tmp_path / "new", lambda name: "embed" in name).values()
    with Engine(model) as engine:
        with pytest.raises(InvalidInputError, match="ties them"):
            engine.update_weights({"lm_head.weight": table, "model.embed_tokens.weight": -table})
        engine.update_weights({"lm_head.weight": table})
        assert answers(engine) == fresh(tmp_path / "new")


def test_bad_weights_change_nothing(tiny, tmp_path):
    good = trained(tiny(), tmp_path / "new")
    norm = "model.norm.weight"
    cut = shutil.copytree(tmp_path / "new", tmp_path / "cut")
    (cut / "model.safetensors").write_bytes((cut / "model.safetensors").read_bytes()[:-9])
    lacking = shutil.copytree(tmp_path / "new", tmp_path / "lacking")
    save_file({k: v for k, v in good.items() if k != norm}, lacking / "model.safetensors")
    faults = [
        (good | {"model.nrom.weight": good[norm]}, "nearest is model.norm.weight"),
        (good | {norm: good[norm][1:]}, "has shape"),
        (good | {norm: good[norm] / 0}, "not finite"),
        (good | {norm: good[norm].long()}, "dense tensor of float32"),
        (good | {norm: good[norm].to("meta")}, "dense tensor"),
        ([*good.items(), (norm, good[norm])], "twice"),
        (good.values(), "a name and a tensor"),
        ([], "no tensors"),
        (3, "named tensors or a path"),
        (tmp_path / "absent", "no file or folder"),
        (tmp_path, "has no model.safetensors"),
        (cut, "truncated"),
        (lacking, f"lacks 1 .* {norm}"),
    ]
    with Engine(tiny()) as engine:
        before = answers(engine)
        for weights, cause in faults:
            with pytest.raises(InvalidInputError, match=cause):
                engine.update_weights(weights)
        engine.reset_prefix_cache()
        assert answers(engine) == before


@pytest.mark.parametrize(
    ("name", "tensor", "options"),
    [
        ("llama", "model.layers.1.mlp.down_proj.weight", {}),
        ("llama", "lm_head.weight", {"quantization": "int8"}),
        ("deepseek_v3", "model.layers.0.self_attn.kv_b_proj.weight", {}),
    ],
)
def test_an_update_that_overflows_float16_changes_nothing(
    tiny, family, tmp_path, name, tensor, options
):
    model = tiny() if name == "llama" else family(name)
    moved = trained(model, tmp_path / "new", lambda name: not HEADS_COPIES.search(name))
    moved[tensor][-1, -1] = -70_000
    save_file(moved, tmp_path / "new/model.safetensors")
    with Engine(model, dtype="float16", enable_prefix_caching=False, **options) as engine:
        before = answers(engine)
        with pytest.raises(InvalidInputError, match=f"{tensor} .* overflows .*float16; no weight"):
            engine.update_weights(tmp_path / "new")
        assert answers(engine) == before


def test_a_folder_whose_config_differs_is_refused_by_the_settings_name(tiny, tmp_path):
    trained(tiny(), tmp_path / "new")
    faults = [
        (rope("default"), r"config: rope_parameters.rope_theta is 100.0, and not 10000.0; no w"),
        ({"rope_parameters": None, "rope_theta": 5.0}, "rope_theta is 5.0"),
        (rope("dynamic", factor=2.0), "rope_type is 'dynamic'"),
        ({"rms_norm_eps": 0.5, "hidden_act": "gelu"}, "hidden_act is 'gelu'.*rms_norm_eps is 0.5"),
        ({"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 8}, "head_dim is 8"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings is True"),
        ({"model_type": "mistral", "sliding_window": 4}, "model_type is 'mistral'"),
        ({"hidden_size": "wide"}, "invalid config.json.*no weight was changed"),
    ]
    with Engine(tiny(), enable_prefix_caching=False) as engine:
        before = answers(engine)
        for changes, cause in faults:
            shutil.copy(tiny() / "config.json", tmp_path / "new")
            edit_json(tmp_path / "new/config.json", use_cache=False, **changes)
            with pytest.raises(InvalidInputError, match=cause):
                engine.update_weights(tmp_path / "new")
        assert answers(engine) == before


def test_the_long_factors_of_longrope_are_compared_too(folder, tmp_path):
    def longrope(factor):
        factors = {"short_factor": [1.0] * 8, "long_factor": [factor] * 8}
        return rope("longrope", original_max_position_embeddings=64, factor=32.0, **factors)

    edit_json(folder / "config.json", **longrope(2.0))
    new = shutil.copytree(folder, tmp_path / "new")
    with Engine(folder, max_model_len=128) as engine:
        engine.update_weights(new)
        edit_json(new / "config.json", **longrope(3.0))
        with pytest.raises(InvalidInputError, match=r"long_factor is \[3\.0"):
            engine.update_weights(new)


def test_the_config_of_a_wrapped_decoder_is_compared_too(family, tmp_path):
    model = family("gemma3_with_vision")
    new = shutil.copytree(model, tmp_path / "new")
    text_config = json.loads((new / "config.json").read_text())["text_config"]
    edit_json(new / "config.json", text_config=text_config | {"sliding_window": 3})
    with Engine(model) as engine, pytest.raises(InvalidInputError, match="sliding_window is 3"):
        engine.update_weights(new)


@pytest.mark.parametrize("name", tiny_families.NATIVE)
def test_every_family_knows_its_config_as_transformers_saves_it_again(family, tmp_path, name):
    """A family whose description cannot be compared by value would refuse every checkpoint."""
    model = family(name)
    config = AutoConfig.from_pretrained(model)
    config.save_pretrained(tmp_path)
    loaded = open_checkpoint(str(model), None)
    require_same_config(loaded, tmp_path)

    text = config.get_text_config()
    field = next(
        each for each in ("layer_norm_epsilon", "norm_eps", "rms_norm_eps") if hasattr(text, each)
    )
    setattr(text, field, 0.5)
    config.save_pretrained(tmp_path)
    with pytest.raises(InvalidInputError, match=rf"{field} is 0\.5"):
        require_same_config(loaded, tmp_path)


def test_a_trainer_may_change_what_no_layer_reads_or_save_no_config(tiny, tmp_path):
    trained(tiny(), tmp_path / "new")
    expected = fresh(tmp_path / "new")
    for path in (tmp_path / "new").glob("tokenizer*"):
        path.unlink()
    notes = {
        "transformers_version": "4.40.0",
        "dtype": "bfloat16",
        "use_cache": False,
        "pad_token_id": 0,
        "attention_dropout": 0.1,
        "max_position_embeddings": 4096,
        "unsloth_version": "1",
    }
    older_spelling = {"rope_parameters": None, "rope_theta": 10_000}
    edit_json(tmp_path / "new/config.json", **notes, **older_spelling)
    with Engine(tiny()) as engine:
        engine.update_weights(tmp_path / "new")
        assert answers(engine) == expected
        engine.update_weights(tiny())
        (tmp_path / "new/config.json").unlink()
        engine.update_weights(tmp_path / "new")
        assert answers(engine) == expected


def test_a_number_that_is_built_in_cannot_change(family):
    with Engine(family("gemma4")) as engine, pytest.raises(InvalidInputError, match="must stay"):
        engine.update_weights({"model.layers.0.layer_scalar": torch.tensor([7.0])})


def test_an_open_stream_ends_on_the_old_weights(tiny, tmp_path):
    trained(tiny(), tmp_path / "new")
    with Engine(tiny()) as engine:
        expected = reply(engine, PROMPTS[1], greedy(30)).token_ids
        stream = engine.stream(PROMPTS[1], greedy(30))
        first = next(stream)
        engine.update_weights(tmp_path / "new")
        assert is_idle(engine)
        assert [token for delta in (first, *stream) for token in delta.token_ids] == expected


def test_no_reply_spans_two_sets_of_weights(tiny, tmp_path):
    trained(tiny(), tmp_path / "new")
    models = [tiny(), tmp_path / "new"]
    either = [fresh(model) for model in models]

    async def main():
        async with AsyncEngine(tiny(), max_num_seqs=2) as engine:
            seen = set()

            async def ask(index):
                while len(seen) < 2 * len(PROMPTS) or count_steps(engine) < 600:
                    (result,) = await engine.generate([PROMPTS[index]], SCORED)
                    seen.add((index, [each[index] for each in either].index(result.outputs[0])))

            asking = asyncio.gather(*map(ask, range(len(PROMPTS))))
            for model in itertools.cycle(models):
                await engine.update_weights(model)
                if asking.done():
                    return await asking

    asyncio.run(main())


def test_resetting_the_prefix_cache_makes_a_prompt_start_again(engine):
    def cached_after_a_reply():
        before = engine.stats()["cached_tokens"]
        reply(engine, PROMPTS[2], greedy(1))
        return engine.stats()["cached_tokens"] - before

    assert [cached_after_a_reply(), cached_after_a_reply()] == [0, 64]
    engine.reset_prefix_cache()
    assert cached_after_a_reply() == 0


@pytest.mark.grid
@pytest.mark.parametrize("options", [{}, {"tensor_parallel_size": 2}, MTP])
def test_sleep_keeps_the_answers(family, tmp_path, options):
    model = family("qwen3_next")
    moved = trained(model, tmp_path / "new", lambda name: "mtp" not in name)
    with Engine(model, **options) as engine:
        before = answers(engine)
        engine.sleep()
        engine.wake_up(["weights"])
        with pytest.raises(RuntimeError, match="asleep"):
            answers(engine)
        engine.wake_up()
        assert answers(engine) == before

        engine.sleep(level=2)
        engine.wake_up()
        with pytest.raises(RuntimeError, match="level 2 dropped the weights"):
            answers(engine)
        engine.update_weights(moved)
        assert answers(engine) == fresh(tmp_path / "new", **options)


def test_sleep_frees_the_pages_of_the_cache_and_the_weights(tiny):
    with Engine(tiny(hidden_size=256, intermediate_size=768)) as engine:
        replies(engine, random_prompts([100] * 8), greedy(1))
        worker = engine.internals.core.runner
        held = [worker.model.head[0].memory, next(iter(worker.cache.memory.values())).memory]
        inner = [tensor[4096:16384] for tensor in held]
        assert all(part.any() for part in inner)
        engine.sleep(level=2)
        assert not any(part.any() for part in inner)


def test_a_card_gets_its_storage_back_and_returns_it(tiny, monkeypatch):
    """The references stand in for a GPU, since they too look up a tensor's address each time."""
    monkeypatch.setattr(offload, "is_on_host", lambda tensor: False)
    with Engine(tiny(), cpu_kernels="reference") as engine:
        before = answers(engine)
        (head,) = engine.internals.core.runner.model.head
        for level in (1, 2):
            engine.sleep(level)
            assert head.stored.untyped_storage().nbytes() == 0
            if level == 2:
                engine.update_weights(tiny())
            engine.wake_up()
            assert answers(engine) == before


def test_the_parameters_of_a_compiled_model(tiny):
    trainer = torch.compile(transformers.AutoModelForCausalLM.from_pretrained(tiny()))
    with torch.no_grad():
        trainer.model.norm.weight.mul_(2)
    params = greedy(4, logprobs=0)
    with Engine(tiny()) as engine, Engine(tiny()) as other:
        engine.update_weights(trainer.named_parameters())
        other.update_weights({"model.norm.weight": trainer.model.norm.weight})
        assert reply(engine, [1, 2], params) == reply(other, [1, 2], params)


def test_a_vision_tower_may_come_along_if_it_is_unchanged(family):
    trainer = tiny_families.load(family("qwen3_5"))
    with torch.no_grad():
        trainer.lm_head.weight.mul_(2)
        expected = trainer(torch.tensor([[1, 2]])).logits[0, -1].log_softmax(-1).max().item()
    with Engine(family("qwen3_5"), dtype="float32") as engine:
        engine.update_weights(trainer.named_parameters())
        (entry,) = reply(engine, [1, 2], greedy(1, logprobs=0)).logprobs
        assert entry.logprob == pytest.approx(expected, abs=1e-3)
        with torch.no_grad():
            next(trainer.model.visual.parameters()).add_(1)
        with pytest.raises(InvalidInputError, match=r"visual.* has changed"):
            engine.update_weights(trainer.named_parameters())
