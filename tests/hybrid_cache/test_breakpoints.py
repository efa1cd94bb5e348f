"""A hybrid keeps its state where prompts will part, on the first pass."""

import json
import shutil

import pytest

from chatting import say
from helpers import PLAIN, greedy, random_prompts, reply
from microengine import Engine
from serving import serving
from tiny_checkpoints import edit_json

SHARED = "Be brief, and be right. " * 10
MARK = {"cache_control": {"type": "ephemeral"}}
LONG = {"max_model_len": 8192}


@pytest.fixture
def hybrid(family, tmp_path):
    folder = shutil.copytree(family("qwen3_5"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=config | {"max_position_embeddings": 8192})
    return folder


def test_a_second_question_under_6000_shared_tokens_is_mostly_cached(hybrid):
    shared, first, second = random_prompts([6000, 40, 40])
    with Engine(hybrid, **LONG) as engine, Engine(hybrid, **LONG, **PLAIN) as plain:
        reply(engine, shared + first, greedy(2))
        params = greedy(4, logprobs=1)
        assert reply(engine, shared + second, params) == reply(plain, shared + second, params)
        assert engine.stats()["cached_tokens"] > 0.9 * 6040


@pytest.mark.parametrize(
    "conversation",
    [
        lambda text: [say("system", SHARED), say("user", text)],
        lambda text: [say("user", [{"type": "text", "text": SHARED, **MARK}, part(text)])],
    ],
    ids=["the last message", "a mark"],
)
def test_a_second_conversation_resumes_where_it_parts(hybrid, conversation):
    with Engine(hybrid) as engine:
        for text in ("What is a tide? " * 4, "Name a bee. " * 4):
            engine.chat(conversation(text), greedy(2))
        assert engine.stats()["cached_tokens"] >= len(SHARED)


def part(text):
    return {"type": "text", "text": text}


def test_anthropics_mark_within_the_system_prompt(hybrid):
    with serving(hybrid, {"max_model_len": 512}) as server:
        for date in ("Monday, and it rains. " * 4, "Sunday, and it snows. " * 4):
            body = {"model": "tiny", "max_tokens": 2, "messages": [say("user", "Hello")]}
            body["system"] = [part(SHARED) | MARK, part(date)]
            usage = server.http.post("/v1/messages", json=body).json()["usage"]
    assert usage["cache_read_input_tokens"] >= len(SHARED)
