"""A PEFT folder that is given as the model loads its base, and applies itself."""

import json
import shutil

import gguf
import pytest

import tiny_gguf
import tiny_loras
from helpers import greedy
from microengine import Engine, ModelLoadError
from tiny_checkpoints import edit_json
from tiny_loras import reply

PARAMS = greedy(6, logprobs=0)
BOTH_WAYS_OUT = r"is ambiguous: it has both .* without the adapter's files.* in lora_modules"


def answer(model, choice=None, **options):
    with Engine(model, **options) as engine:
        return reply(engine, "Hello", PARAMS, choice)


@pytest.fixture
def expected(tiny, lora):
    return answer(tiny(), "tuned", lora_modules={"tuned": lora(tiny())})


def test_it_runs_on_the_base_that_its_config_names(tiny, adapter, expected):
    assert answer(adapter) == expected != answer(tiny())


@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
def test_weights_beside_it_may_have_it_merged_in(tiny, adapter, expected, shard_size):
    shutil.copytree(tiny(shard_size=shard_size), adapter, dirs_exist_ok=True)
    with pytest.raises(ModelLoadError, match=BOTH_WAYS_OUT):
        Engine(adapter)
    assert answer(tiny(), "tuned", lora_modules={"tuned": adapter}) == expected


def test_so_may_a_gguf_file_beside_it(tiny, adapter):
    file = tiny_gguf.write(tiny(), adapter / "m.F32.gguf")
    for model in (adapter, f"{adapter}:F32"):
        with pytest.raises(ModelLoadError, match=BOTH_WAYS_OUT):
            Engine(model)
    assert answer(file, "tuned", lora_modules={"tuned": adapter}) != answer(file)

    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(ModelLoadError, match=BOTH_WAYS_OUT):
        Engine(adapter)


def test_its_own_copy_in_gguf_is_no_model(adapter, expected):
    writer = gguf.GGUFWriter(adapter / "adapter-F16-LoRA.gguf", "llama")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert answer(adapter) == expected


def test_another_adapter_takes_its_place_for_a_request(tiny, lora, adapter):
    modules = {"other": lora(tiny(), seed=1)}
    on_base = answer(tiny(), "other", lora_modules=modules)
    assert answer(adapter, "other", lora_modules=modules) == on_base


def test_its_template_and_defaults_come_before_the_bases(adapter):
    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (adapter / "generation_config.json").write_text(json.dumps({"temperature": 0.25}))
    with Engine(adapter) as engine:
        (result,) = engine.chat([{"role": "user", "content": "abc"}], PARAMS)
        assert len(result.prompt_token_ids) == 3
        assert engine.default_params.temperature == 0.25


def test_a_base_that_cannot_be_used_is_named(tiny, lora, adapter):
    for base, cause in [
        (None, "no valid base_model_name_or_path"),
        (str(adapter / "absent"), "cannot open the base of .*absent"),
        (str(lora(tiny())), "is itself an adapter"),
    ]:
        edit_json(adapter / "adapter_config.json", base_model_name_or_path=base)
        with pytest.raises(ModelLoadError, match=cause):
            Engine(adapter)


def test_it_is_never_run_without_a_part_that_cannot_be_applied(adapter, family, tmp_path):
    edit_json(adapter / "adapter_config.json", use_dora=True)
    with pytest.raises(ModelLoadError, match="DoRA"):
        Engine(adapter)
    other = tiny_loras.save(family("gpt_neox"), tmp_path / "other", target_modules=["dense"])
    with pytest.raises(ModelLoadError, match="a LoRA adapter needs our layers"):
        Engine(other)
