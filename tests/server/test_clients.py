"""A client cannot edit its history or its own fields, so neither is a reason for a 400."""

import json
import logging
import re

import pytest

from chatting import call, say, with_tokens
from serving import GREEDY, HI, serving

CHAT = {"messages": HI, "max_tokens": 6, **GREEDY}
PNG = "data:image/png;base64,iVBORw0KGgo="
LONG = "Be brief, and be right. " * 30
GATHERING = (
    "{% for m in messages if m.role == 'system' %}{{ m.content }}|{% endfor %}"
    "{% for m in messages if m.role != 'system' %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
)
WIDE = {"max_model_len": 1500, "max_num_batched_tokens": 512}


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny(), WIDE) as server:
        yield server


def post(server, route, body):
    response = server.http.post(f"/v1/{route}", json=body)
    assert response.status_code == 200, response.text
    return response.json()


def prompts_of(server, monkeypatch):
    """Returns a list that gains the text of each prompt."""
    inputs, texts = server.internals.inputs, []
    requests = inputs.requests

    def spy(call, *more):
        texts.extend(inputs.tokenizer.decode(each.prompt.token_ids) for each in call)
        return requests(call, *more)

    monkeypatch.setattr(inputs, "requests", spy)
    return texts


def test_fields_that_change_nothing(server):
    extra = {"cache_prompt": True, "keep_alive": "5m", "timings_per_token": True, "typical_p": 1}
    extra |= {"mirostat": 0, "mirostat_tau": 5, "stop": "", "no_stop_trim": False}
    extra |= {"return_hidden_states": False, "separate_reasoning": True, "stream_reasoning": True}
    plain = post(server, "chat/completions", CHAT)["choices"]
    assert post(server, "chat/completions", CHAT | extra)["choices"] == plain
    post(server, "completions", {"prompt": "a"} | extra)
    post(server, "responses", {"input": "a", "max_output_tokens": 2} | extra)


@pytest.mark.parametrize(
    "extra", [{"mirostat": 2}, {"typical_p": 0.5}, {"separate_reasoning": False}]
)
def test_one_that_would_is_refused_by_name(server, extra):
    response = server.http.post("/v1/chat/completions", json=CHAT | extra)
    assert (response.status_code, response.json()["error"]["param"]) == (400, *extra)


def test_fields_with_a_meaning(server):
    def text(**keys):
        return post(server, "completions", {"prompt": "abcdef", **GREEDY} | keys)["choices"][0][
            "text"
        ]

    few = {"allowed_token_ids": list(range(64, 90))}
    assert text(repeat_penalty=9, **few) == text(repetition_penalty=9, **few) != text(**few)
    assert text(truncate_prompt_tokens=2) == text(prompt="ef") != text()
    assert text(allowed_token_ids=[64], stop="aa", no_stop_trim=True) == "aa"
    assert text(allowed_token_ids=[64], max_tokens=-1, prompt="a" * 1470) == "a" * 30

    too_long = CHAT | {"messages": [say("user", "a" * 2000)], "truncate_prompt_tokens": -1}
    assert post(server, "chat/completions", too_long)["usage"]["prompt_tokens"] == 1500 - 6


def test_include_reasoning_and_default_variables(tiny, tmp_path, monkeypatch):
    model = with_tokens(tiny(vocab_size=320), tmp_path, "qwen3", ["<think>", "</think>"])
    with serving(model, {"default_chat_template_kwargs": {"enable_thinking": False}}) as server:
        prompts = prompts_of(server, monkeypatch)
        post(server, "chat/completions", CHAT)
        opening = server.internals.inputs.tokenizer.encode("<think>")[0]
        thinking = CHAT | {"reasoning_effort": "high", "logit_bias": {opening: 100}}
        shown, hidden = (
            post(server, "chat/completions", thinking | {"include_reasoning": each})["choices"][0]
            for each in (True, False)
        )
    assert ["</think>" in prompt for prompt in prompts] == [True, False, False]
    assert shown["message"]["reasoning"] and "reasoning" not in hidden["message"]


def test_items_of_codex(server, monkeypatch):
    prompts = prompts_of(server, monkeypatch)
    content = [{"type": "input_text", "text": "The build is green."}]
    items = [
        say("user", "Go"),
        {"type": "tool_search_call", "call_id": "1", "arguments": {"query": "x"}},
        {"type": "tool_search_output", "call_id": "1", "tools": []},
        {"type": "agent_message", "author": "/root/ci", "recipient": "/root", "content": content},
    ]
    post(server, "responses", {"input": items, "max_output_tokens": 1})
    assert "from /root/ci to /root:\nThe build is green." in prompts[0]


def test_an_image_in_a_past_result_becomes_a_note(server, monkeypatch):
    prompts = prompts_of(server, monkeypatch)
    image = {"type": "image_url", "image_url": {"url": PNG}}
    history = [*HI, say("assistant", "", tool_calls=[call("look", "{}")]), say("tool", [image])]
    post(server, "chat/completions", CHAT | {"messages": history})
    output = [{"type": "input_image", "image_url": PNG}]
    items = [*HI, {"type": "function_call_output", "call_id": "1", "output": output}]
    post(server, "responses", {"input": items, "max_output_tokens": 1})
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [block]}
    post(server, "messages", {"messages": [*HI, say("user", [result])], "max_tokens": 1})
    assert ["The image is left out" in prompt for prompt in prompts] == [True] * 3


def test_a_billing_line_does_not_defeat_the_cache(server):
    for number in (1, 2):
        system = say("system", f"x-anthropic-billing-header: cch={number};\n{LONG}")
        usage = post(server, "chat/completions", CHAT | {"messages": [system, *HI]})["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] > 0.9 * usage["prompt_tokens"]


def test_a_later_developer_message_stays_in_its_place(tiny, monkeypatch):
    with serving(tiny(), WIDE | {"chat_template": GATHERING}) as server:
        prompts = prompts_of(server, monkeypatch)
        items = [say("developer", "First."), say("user", LONG)]
        for more in ([], [say("assistant", "Yes."), say("developer", "Later."), *HI]):
            usage = post(server, "responses", {"input": items + more, "max_output_tokens": 1})[
                "usage"
            ]
    assert prompts[1].startswith("First.|") and prompts[1].index("Later.") > prompts[1].index(
        "Yes."
    )
    assert usage["input_tokens_details"]["cached_tokens"] >= len(LONG)


def test_a_thread_is_refused_and_thinking_between_tools_is_not(server):
    body = {"messages": HI, "max_tokens": 1}
    post(server, "messages", body | {"thinking": {"type": "between_tools"}})
    response = server.http.post("/v1/messages", json=body | {"thread": {"type": "continue"}})
    assert response.status_code == 400 and "thread" in response.text


def test_the_root_says_what_is_running(server):
    about = server.http.get("/").json()
    assert about["models"] == ["tiny"] and {"POST /v1/messages", "GET /version"} < {
        *about["routes"]
    }
    assert server.http.get("/version").json() == {"version": about["version"]}


def logged(server, caplog, body, route="/v1/chat/completions", **headers):
    caplog.set_level(logging.INFO, "microengine")
    response = server.http.post(route, content=json.dumps(body), headers=headers)
    server.http.get("/health")  # by when the line has been written
    request_id = response.headers["x-request-id"]
    (line,) = (each for each in caplog.messages if request_id in each)
    return line


def test_a_requests_line(server, caplog):
    body = CHAT | {"messages": [say("user", "A secret of twenty bytes")], "ignore_eos": True}
    logged(server, caplog, body)
    line = logged(server, caplog, body | {"stream": True}, **{"x-request-id": "router-7"})
    ending = r"200 43\+6 tokens [\d.]+ s cached=32 finish=length"
    assert re.fullmatch(rf"\d{{4}}-\d\d-\d\dT\S+ router-7 POST /v1/chat/completions {ending}", line)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"temperature": "secret\nforged"}, "param=temperature cause='temperature="),
        ({"messages": [say("user", {"a": "it's secret"})]}, "must be a string"),
        ({"model": "secret"}, "is not served here"),
        ({"guided_regex": "secret("}, "guided_regex is invalid"),
        ({"secret\nforged": 1}, "unknown option"),
    ],
)
def test_a_refusals_line_has_its_cause_and_no_text(server, caplog, fault, cause):
    line = logged(server, caplog, CHAT | fault, **{"x-request-id": "a b"})
    assert cause in line and "secret" not in line and "\n" not in line and " req_" in line


def test_a_flag_logs_the_text_on_one_line(tiny, caplog):
    with serving(tiny(), enable_log_requests=True) as server:
        line = logged(server, caplog, CHAT | {"model": "secret\n\u2028forged"})
    assert line.count("secret") == 2 and line.isascii() and line.isprintable()
