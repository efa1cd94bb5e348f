"""An adapter's chats use the template that it was trained with."""

import json

import pytest

from helpers import greedy
from microengine import LLM, Engine, LoRARequest, ModelLoadError, SamplingParams
from serving import HI, serving

OWN = "{% for m in messages %}Q: {{ m.content }}{% endfor %} A:"
GIVEN = "{% for m in messages %}{{ m.content }}?{% endfor %}"


def prompt(engine, lora):
    (result,) = engine.chat(HI, greedy(1), lora_request=lora)
    return engine.internals.inputs.tokenizer.decode(result.prompt_token_ids)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("chat_template.jinja", OWN),
        ("tokenizer_config.json", json.dumps({"chat_template": OWN})),
        (
            "tokenizer_config.json",
            json.dumps({"chat_template": [{"name": "default", "template": OWN}]}),
        ),
    ],
)
def test_only_its_own_chats_use_it(tiny, adapter, file, content):
    (adapter / file).write_text(content)
    with Engine(tiny(), lora_modules={"own": adapter}) as engine:
        assert prompt(engine, "own") == prompt(engine, LoRARequest("x", 1, adapter)) == "Q: Hi A:"
        assert prompt(engine, None).startswith("<|im_start|>user")
    with Engine(tiny(), lora_modules={"own": adapter}, chat_template=GIVEN) as engine:
        assert prompt(engine, "own") == "Hi?"


def test_so_do_the_server_and_llm(tiny, adapter):
    (adapter / "chat_template.jinja").write_text(OWN)
    with serving(tiny(), {"lora_modules": {"own": str(adapter)}}) as server:
        body = {"model": "own", "messages": HI}
        usage = server.client.chat.completions.create(**body, max_tokens=1).usage
        counted = server.http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]
        tokenized = server.http.post("/tokenize", json=body).json()["count"]
    assert usage.prompt_tokens == counted == tokenized == len("Q: Hi A:")
    (result,) = LLM(tiny()).chat(HI, greedy(1), lora_request=LoRARequest("x", 1, adapter))
    assert result.prompt == "Q: Hi A:"


def test_its_own_end_of_turn_ends_its_replies(tiny, adapter):
    (adapter / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    params = SamplingParams(max_tokens=3, allowed_token_ids=[256])
    with Engine(tiny(), lora_modules={"own": adapter}) as engine:
        results = engine.chat([HI, HI], params, lora_request=["own", None])
    assert [result.outputs[0].finish_reason for result in results] == ["stop", "length"]


def test_a_broken_template_is_named(tiny, adapter):
    (adapter / "chat_template.jinja").write_text("{% for m in messages %}")
    with pytest.raises(ModelLoadError, match="chat_template is invalid at line 1"):
        Engine(tiny(), lora_modules={"own": adapter})
