"""vLLM's `return_token_ids` and `return_tokens_as_token_ids`, which trainers read."""

import json

import pytest

from serving import HI, serving

# These tokens are parts of characters, so some of them add nothing to a stream's text.
ASK = {"max_tokens": 6, "ignore_eos": True, "seed": 1, "n": 2, "allowed_token_ids": [97, 226, 130]}
IDS = {"return_token_ids": True}
NAMES = {"return_tokens_as_token_ids": True}
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny()) as server:
        yield server


def whole(server, path, **fields):
    return server.http.post(path, json=ASK | fields).raise_for_status().json()


def chunks(server, path, **fields):
    text = server.http.post(path, json=ASK | fields | {"stream": True}).text
    return [json.loads(event) for event in text.split("data: ")[1:-1]]


def parts_of(chunks, index):
    return [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]


def spelled(ids):
    return [f"token_id:{token}" for token in ids]


def test_each_completion_has_its_own_ids_and_its_prompts(server):
    prompts = [[5, 6, 7], [8]]
    choices = whole(server, COMPLETIONS, prompt=prompts, logprobs=0, **IDS, **NAMES)["choices"]
    streamed = chunks(server, COMPLETIONS, prompt=prompts, **IDS)

    assert len(choices) == 4
    for index, choice in enumerate(choices):
        assert choice["prompt_token_ids"] == prompts[index // 2]
        assert server.internals.inputs.tokenizer.decode(choice["token_ids"]) == choice["text"]
        assert choice["logprobs"]["tokens"] == spelled(choice["token_ids"])

        parts = parts_of(streamed, index)
        assert [part["token_ids"] for part in parts] == [[token] for token in choice["token_ids"]]
        assert parts[0]["prompt_token_ids"] == choice["prompt_token_ids"]
        assert not any("prompt_token_ids" in part for part in parts[1:])


def test_a_chat_has_its_prompts_ids_once_at_the_top(server):
    prompt_ids = server.http.post("/tokenize", json={"messages": HI}).json()["tokens"]
    reply = whole(server, CHAT, messages=HI, logprobs=True, top_logprobs=2, **IDS, **NAMES)
    first, *later = streamed = chunks(server, CHAT, messages=HI, **IDS)

    assert reply["prompt_token_ids"] == first["prompt_token_ids"] == prompt_ids
    assert not any("prompt_token_ids" in chunk for chunk in later)
    for index, choice in enumerate(reply["choices"]):
        entries = choice["logprobs"]["content"]
        assert [entry["token"] for entry in entries] == spelled(choice["token_ids"])
        assert all(top["token"].startswith("token_id:") for top in entries[0]["top_logprobs"])
        streamed_ids = [token for part in parts_of(streamed, index) for token in part["token_ids"]]
        assert streamed_ids == choice["token_ids"] and len(streamed_ids) == 6


def test_the_token_that_stopped_a_reply_is_among_its_ids(server):
    stopping = {"allowed_token_ids": [97], "stop_token_ids": [97], "n": 1}
    (choice,) = whole(server, COMPLETIONS, prompt="a", **stopping, **IDS)["choices"]
    assert (choice["text"], choice["token_ids"]) == ("", [97])


def test_spelling_an_echo_as_ids_moves_no_offset(server):
    echo = {"prompt": [104, 32, 105], "echo": True, "logprobs": 1, "n": 1}
    (plain,) = whole(server, COMPLETIONS, **echo)["choices"]
    (named,) = whole(server, COMPLETIONS, **echo, **IDS, **NAMES)["choices"]
    assert named["logprobs"]["tokens"] == spelled(echo["prompt"] + named["token_ids"])
    assert "token_id:32" in named["logprobs"]["top_logprobs"][1]
    assert named["logprobs"]["text_offset"] == plain["logprobs"]["text_offset"]
    assert "token_ids" not in plain and "prompt_token_ids" not in plain


def test_the_ids_count_in_a_calls_cost(tiny):
    body = {"prompt": [1] * 120, "n": 16, "max_tokens": 1}
    with serving(tiny(), max_request_bytes=110_000) as server:
        assert server.http.post(COMPLETIONS, json=body).status_code == 200
        refused = server.http.post(COMPLETIONS, json=body | IDS)
    assert "max_request_bytes" in refused.json()["error"]["message"]
