"""Calls that are within the size of a body, and ask for as much work as one field can."""

import base64
import io
import json
import random
import string
from typing import Any, NamedTuple

from bench.support.prose import PROSE

VOCABULARY = 49_152  # SmolLM2's
CHAT = "/v1/chat/completions"


class Call(NamedTuple):
    bodies: list[bytes]  # which are sent together
    path: str


def call(path: str = "/v1/completions", times: int = 1, **fields: Any) -> Call:
    return Call([json.dumps(fields, separators=(",", ":")).encode()] * times, path)


def ids(count: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(100, VOCABULARY), k=count)


def words(count: int) -> list[str]:
    rng = random.Random(0)
    return ["".join(rng.choices(string.ascii_lowercase, k=10)) for _ in range(count)]


def user(content: object) -> list[dict[str, object]]:
    return [{"role": "user", "content": content}]


def object_schema(width: int) -> dict[str, object]:
    return {"type": "object", "properties": {word: {"type": "string"} for word in words(width)}}


def text_calls() -> dict[str, Call]:
    many = ["Hello"] * 1024
    crowd: dict[str, Any] = {"prompt": ["Hello"] * 8, "n": 128, "max_tokens": 500}
    biases = dict.fromkeys(range(VOCABULARY), 1)
    schema = object_schema(20)
    tools = [
        {"type": "function", "function": {"name": word, "parameters": schema, "strict": True}}
        for word in words(512)
    ]
    long_prompts = [call(prompt=ids(8000, seed), max_tokens=1).bodies[0] for seed in range(4)]
    return {
        "1,024 prompts, a huge regex, four times": call(
            prompt=many, guided_regex="a{1000000000}", times=4
        ),
        "2,000 tokens, prompt_logprobs 100, n 128": call(
            prompt=ids(2000), prompt_logprobs=100, n=128
        ),
        "the same with n 10": call(prompt=ids(2000), prompt_logprobs=100, n=10, max_tokens=1),
        "500 tokens, prompt_logprobs 100, n 40": call(
            prompt=ids(500), prompt_logprobs=100, n=40, max_tokens=1
        ),
        "500 tokens, echo, logprobs 100, n 64": call(
            prompt=ids(500), echo=True, logprobs=100, n=64
        ),
        "the same with n 40, streamed": call(
            prompt=ids(500), echo=True, logprobs=100, n=40, max_tokens=1, stream=True
        ),
        "top_logprobs 100, n 128, streamed": call(
            CHAT, messages=user("A story"), logprobs=True, top_logprobs=100, n=128, stream=True
        ),
        "every token biased, 1,024 choices": call(**crowd, logit_bias=biases),
        "the same with a penalty": call(**crowd, logit_bias=biases, presence_penalty=1),
        "the same with 128 choices": call(
            prompt="Hello", n=128, max_tokens=500, logit_bias=biases, presence_penalty=1
        ),
        "every token allowed, 1,024 choices": call(
            **crowd, allowed_token_ids=list(range(VOCABULARY))
        ),
        "1,024 bad words, 1,024 choices": call(**crowd, bad_words=words(1024)),
        "64 long stops, 1,024 choices": call(**crowd, stop=[" " + w * 24 for w in words(64)]),
        "2,000 tokens with a penalty, n 128": call(
            prompt=ids(2000), n=128, max_tokens=500, repetition_penalty=1.2
        ),
        "2,000 tokens with their ids, 1,024 choices": call(
            prompt=[ids(2000)] * 8, n=128, max_tokens=1, return_token_ids=True
        ),
        "four prompts of 8,000 tokens": Call(long_prompts, "/v1/completions"),
        "1,024 prompts of 15 kB": call(prompt=[PROSE[at : at + 15_000] for at in range(1024)]),
        "detokenize 8 million ids": call("/detokenize", tokens=[1] * 8_000_000),
        "detokenize 1 million ids": call("/detokenize", tokens=ids(1_000_000)),
        "tokenize 1 MB": call("/tokenize", prompt=(PROSE * 9)[:1_000_000]),
        "400,000 messages": call(CHAT, messages=user("a") * 400_000),
        "32,000 messages": call(CHAT, messages=user("a") * 32_000),
        "250,000 parts": call(CHAT, messages=user([{"type": "text", "text": "a"}] * 250_000)),
        "5 million empty arrays": call(prompt="Hello", metadata=[[]] * 5_000_000),
        "1 million unknown fields": Call(
            [json.dumps(dict.fromkeys(words(1_000_000), 1), separators=(",", ":")).encode()], CHAT
        ),
        "an ambiguous grammar, n 16": call(
            prompt="Hello", n=16, max_tokens=200, guided_grammar="start: s\ns: s s | /[a-z ]/"
        ),
        "the same from 16 clients": call(
            prompt="Hello", times=16, max_tokens=200, guided_grammar="start: s\ns: s s | /[a-z ]/"
        ),
        "a regex with many states, 1,024 choices": call(
            **crowd, guided_regex="[a-z ]*a[a-z ]{200}"
        ),
        "a schema of 14,000 properties": call(prompt="Hello", guided_json=object_schema(14_000)),
        "a schema of 7,000 properties": call(prompt="Hello", guided_json=object_schema(7000)),
        "512 strict tools": call(CHAT, messages=user("Hello"), tools=tools),
    }


def media_calls() -> dict[str, Call]:
    from PIL import Image

    def images(edge: int, count: int, times: int = 1) -> Call:
        content = io.BytesIO()
        Image.new("RGB", (edge, edge), "red").save(content, "PNG")
        url = "data:image/png;base64," + base64.b64encode(content.getvalue()).decode()
        parts = [{"type": "image_url", "image_url": {"url": url}}] * count
        return call(CHAT, times, messages=user(parts), max_tokens=4)

    return {
        "an 8 x 8 PNG": images(8, 1),
        "four of them": images(8, 4),
        "four of them, from four clients": images(8, 4, times=4),
        "a PNG of 64 million pixels": images(8000, 1),
    }
