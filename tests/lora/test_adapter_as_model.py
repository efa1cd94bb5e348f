"""A PEFT folder that is given as the model loads its base, and applies itself."""

import json
import shutil

import pytest

import tiny_loras
from helpers import greedy
from microengine import Engine, ModelLoadError
from tiny_checkpoints import edit_json
from tiny_loras import reply

PARAMS = greedy(6, logprobs=0)


def answer(model, choice=None, **options):
    with Engine(model, **options) as engine:
        return reply(engine, "Hello", PARAMS, choice)


@pytest.fixture
def expected(tiny, lora):
    return answer(tiny(), "tuned", lora_modules={"tuned": lora(tiny())})


def test_it_runs_on_the_base_that_its_config_names(tiny, adapter, expected):
    assert answer(adapter) == expected != answer(tiny())


def test_it_runs_on_the_weights_beside_it(folder, adapter, expected):
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=None)
    shutil.copytree(adapter, folder, dirs_exist_ok=True)
    assert answer(folder) == expected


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
    with pytest.raises(ModelLoadError, match="a LoRA adapter needs our layers"):
        Engine(tiny_loras.save(family("olmo2"), tmp_path / "olmo2"))
