"""A call's `model` picks the adapter, in every protocol."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import tiny_loras
from helpers import greedy
from microengine import Engine, InvalidInputError
from serving import HI, serving

NAMES = ["tiny", "org/red", "blue"]
GREEDY = {"temperature": 0, "max_tokens": 8}
# For each route, a body and the way to its reply's text.
ROUTES = {
    "/v1/completions": ({"prompt": "Hi", **GREEDY}, ["choices", 0, "text"]),
    "/v1/chat/completions": ({"messages": HI, **GREEDY}, ["choices", 0, "message", "content"]),
    "/v1/messages": ({"messages": HI, **GREEDY}, ["content", 0, "text"]),
    "/v1/responses": (
        {"input": "Hi", "temperature": 0, "max_output_tokens": 8},
        ["output", 0, "content", 0, "text"],
    ),
}
COUNTING = {
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [1]},
    "/v1/messages/count_tokens": {"messages": HI},
}


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    return {
        name: str(tiny_loras.save(tiny(), tmp_path_factory.mktemp("lora"), seed))
        for seed, name in enumerate(NAMES[1:])
    }


@pytest.fixture(scope="module")
def oracle(tiny, adapters):
    with Engine(tiny(), lora_modules=adapters) as engine:
        yield engine


@pytest.fixture(scope="module")
def server(tiny, adapters):
    with serving(tiny(), {"lora_modules": adapters}) as server:
        yield server


def answer(server, path, model):
    body, keys = ROUTES[path]
    reply = server.http.post(path, json=body | {"model": model}).raise_for_status().json()
    text = reply
    for key in keys:
        text = text[key]
    return reply["model"], text


def expected_text(oracle, path, adapter):
    params = greedy(8).replace(ignore_eos=False)
    if path == "/v1/completions":
        return oracle.generate("Hi", params, lora_request=adapter)[0].outputs[0].text
    return oracle.chat(HI, params, lora_request=adapter)[0].outputs[0].text


@pytest.mark.parametrize("path", ROUTES)
def test_the_reply_is_the_adapters_and_names_it(server, oracle, path):
    texts = [expected_text(oracle, path, adapter) for adapter in (None, *NAMES[1:])]
    assert len(set(texts)) == 3
    assert [answer(server, path, name) for name in NAMES] == list(zip(NAMES, texts, strict=True))
    assert answer(server, path, None) == ("tiny", texts[0])


@pytest.mark.parametrize("path", ROUTES)
def test_a_stream_names_the_adapter(server, path):
    body = ROUTES[path][0] | {"model": "blue", "stream": True}
    text = server.http.post(path, json=body).text
    assert '"model":"blue"' in text
    assert '"model":"tiny"' not in text


def test_every_choice_of_a_mixed_crowd_has_the_bits_that_it_has_alone(server, oracle):
    prompts = ["a" * 40, "b"]  # the first is long enough for the prefix cache

    def served(name):
        body = {"model": name, "prompt": prompts, "n": 2, "logprobs": 0, "ignore_eos": True}
        choices = server.http.post("/v1/completions", json=body | GREEDY).json()["choices"]
        return [choice["logprobs"]["token_logprobs"] for choice in choices]

    def alone(adapter):
        results = oracle.generate(prompts, greedy(8, logprobs=0, n=2), lora_request=adapter)
        outputs = [output for result in results for output in result.outputs]
        return [[entry.logprob for entry in output.logprobs] for output in outputs]

    with ThreadPoolExecutor(6) as pool:
        crowd = list(pool.map(served, NAMES * 2))
    assert crowd == [alone(adapter) for adapter in (None, *NAMES[1:])] * 2


@pytest.mark.parametrize("path", [*ROUTES, *COUNTING])
def test_an_adapter_is_known_and_another_name_is_not(server, path):
    body = COUNTING.get(path) or ROUTES[path][0]
    assert server.http.post(path, json=body | {"model": "blue"}).status_code == 200
    refused = server.http.post(path, json=body | {"model": "green"})
    assert refused.status_code == 404
    assert "use 'tiny' or 'org/red' or 'blue'" in refused.json()["error"]["message"]


def test_the_list_of_models_gives_each_adapter_its_parent(server):
    listed = [(card.id, card.parent) for card in server.client.models.list()]
    assert listed == [("tiny", None), ("org/red", "tiny"), ("blue", "tiny")]
    assert server.http.get("/v1/models/org/red").json()["id"] == "org/red"
    assert server.http.get("/v1/models/green").status_code == 404


def test_a_peft_folder_as_the_model_applies_itself(adapters, oracle):
    with serving(adapters["org/red"], {"lora_modules": {"blue": adapters["blue"]}}) as server:
        for path in ROUTES:
            red = ("tiny", expected_text(oracle, path, "org/red"))
            assert answer(server, path, "tiny") == answer(server, path, None) == red
            assert answer(server, path, "blue") == ("blue", expected_text(oracle, path, "blue"))


def test_an_adapter_may_not_have_the_served_name(tiny, adapters, run):
    engine = {"lora_modules": {"tiny": adapters["blue"]}}
    with pytest.raises(InvalidInputError, match="served model's name"), serving(tiny(), engine):
        pass

    flags = ["--served-model-name", "a", "--lora-modules", "a=b"]
    status, _, errors = run("serve", "/never/loaded", *flags)
    assert status == 2
    assert "served model's name" in errors
