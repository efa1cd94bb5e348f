"""Ray Serve and Ray Data on a real local Ray instance, against one engine."""

import contextlib
import itertools
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai
import pyarrow
import pytest
import ray
import yaml
from ray import serve

import tiny_loras
from helpers import descendants, greedy, reply, wait_until
from microengine import Engine, EngineConfig, InvalidInputError, SamplingParams
from microengine.ray import build_app, generate
from microengine.ray.data import _Generate
from microengine.ray.routing import favourite, prefix_of
from serving import GREEDY, HI, serving
from two_legs import ask, chat, completion

ENDLESS = {"max_tokens": 60000, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def cluster():
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    ray.init(
        "local",
        num_cpus=2,
        include_dashboard=False,
        object_store_memory=1 << 28,
        log_to_driver=False,
    )
    yield
    ray.shutdown()


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    return str(tiny_loras.save(tiny(), tmp_path_factory.mktemp("lora")))


@pytest.fixture(scope="class")
def served(request, cluster, tiny, adapter):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    example_path = Path(__file__).parents[2] / "configs" / request.cls.config_file
    (example,) = yaml.safe_load(example_path.read_text())["applications"]
    model = str(tiny(max_position_embeddings=65536))
    args = {
        "model": model,
        "served_model_name": "tiny",
        "lora_modules": {"tuned": adapter},
        "api_key": "key",
        "num_kv_blocks": 20000,
        "max_num_seqs": 12,
    }
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    serve.run(build_app(example["args"] | args | {"max_body_bytes": 9999, "num_threads": 1}))
    url = f"http://127.0.0.1:{port}"
    with (
        httpx.Client(base_url=url, headers={"Authorization": "Bearer key"}) as http,
        openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0, timeout=60) as client,
    ):
        yield SimpleNamespace(model=model, http=http, client=client)
    serve.shutdown()


class TestServe:
    config_file = "ray-serve.yaml"

    @pytest.mark.slow
    def test_the_openai_client_gets_one_engines_replies(self, served):
        (result,) = Engine(served.model).chat(HI, SamplingParams(temperature=0, max_tokens=20))
        expected = result.outputs[0].text
        create = served.client.chat.completions.create
        assert create(messages=HI, max_tokens=20, **GREEDY).choices[0].message.content == expected
        chunks = create(messages=HI, max_tokens=20, stream=True, **GREEDY)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
        assert [model.id for model in served.client.models.list()] == ["tiny", "tuned"]

    @pytest.mark.slow
    def test_model_picks_the_adapter_on_every_replica(self, served, adapter):
        prompts = list("abcdefgh")  # which the router spreads
        params = SamplingParams(temperature=0, max_tokens=16)
        engine = Engine(served.model, lora_modules={"tuned": adapter})
        for result in engine.generate(prompts, params, lora_request="tuned"):
            got = served.client.completions.create(
                model="tuned", prompt=result.prompt, temperature=0
            )
            assert (got.model, got.choices[0].text) == ("tuned", result.outputs[0].text)

    @pytest.mark.slow
    def test_the_servers_refusals_come_through(self, served):
        post = served.http.post
        assert post("/v1/completions", content=b"[" * 5000).status_code == 400
        assert post("/v1/completions", content=b" " * 10000).status_code == 413
        keyless = post("/v1/completions", json={"prompt": "a"}, headers={"Authorization": ""})
        assert keyless.status_code == 401
        assert served.http.get("/metrics").status_code == 404

    @pytest.mark.slow
    def test_a_common_prefix_goes_to_one_replica(self, served):
        def cached(text):
            usage = served.client.completions.create(prompt=text, **GREEDY).usage
            return usage.prompt_tokens_details.cached_tokens

        counts = [cached(letter * 320 + end) for letter in "abcd" for end in "123"]
        assert counts == [0, 320, 320] * 4

    @pytest.mark.slow
    @pytest.mark.parametrize("streamed", [True, False])
    def test_a_client_that_leaves_gives_up_its_seat(self, served, streamed):
        """More leave than both replicas have seats, and their replies would run for minutes."""

        def leave(_):
            if streamed:
                with served.client.completions.create(
                    prompt="a", stream=True, **GREEDY, **ENDLESS
                ) as stream:
                    return next(stream)
            with pytest.raises(openai.APITimeoutError):
                served.client.completions.create(prompt="a", timeout=1, **GREEDY, **ENDLESS)

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(leave, range(32)))
        assert served.client.completions.create(prompt="a", **GREEDY).choices[0].finish_reason

    @pytest.mark.slow
    def test_a_killed_replica_fails_its_own_requests_aloud(self, served):
        """Twelve streams of one prompt pass Ray's usual limit of 5, and reach both replicas."""
        started = threading.Semaphore(0)
        enough = threading.Event()

        def listen():
            try:
                with served.client.completions.create(
                    prompt="b", stream=True, **GREEDY, **ENDLESS
                ) as stream:
                    for count, _ in enumerate(stream):
                        if not count:
                            started.release()
                        if enough.is_set():
                            return "running"
            except openai.APIError as error:
                return error.message
            return "cut short"

        with ThreadPoolExecutor(12) as pool:
            try:
                outcomes = []
                for _ in range(12):
                    outcomes.append(pool.submit(listen))
                    assert started.acquire(timeout=60)
                descendants("ServeReplica:default:Replica")[0].kill()
                wait_until(lambda: any(outcome.done() for outcome in outcomes))
            finally:
                enough.set()
        endings = {outcome.result() for outcome in outcomes}
        assert endings == {"running", "the replica that held this request was lost"}
        for letter in "abcdefgh":
            assert served.client.completions.create(prompt=letter, **GREEDY).choices


@contextlib.contextmanager
def moved(source, target):
    source.rename(target)
    try:
        yield
    finally:
        target.rename(source)


class TestPrefillPool:
    config_file = "ray-prefill-decode.yaml"

    @pytest.fixture
    def alone(self, served, adapter):
        with serving(
            served.model, {"max_model_len": 256, "lora_modules": {"tuned": adapter}}
        ) as one:
            yield one.http

    @pytest.mark.slow
    def test_the_replies_are_one_servers(self, served, alone):
        bodies = [completion(1), completion(2, stream=True, n=2), chat(3), chat(4, stream=True)]
        for body in [*bodies, completion(5, model="tuned")]:
            got = ask(served.http, body)
            assert got.bits == ask(alone, body).bits
            assert got.cached >= 96

    @pytest.mark.slow
    def test_the_agents_routes_use_the_pool_too(self, served):
        messages = chat(6)["messages"]
        usage = served.client.responses.create(
            model="tiny", input=messages, max_output_tokens=16
        ).usage
        assert usage.input_tokens_details.cached_tokens >= 96
        body = {"model": "tiny", "messages": chat(7)["messages"], "max_tokens": 4}
        usage = served.http.post("/v1/messages", json=body).json()["usage"]
        assert usage["cache_read_input_tokens"] >= 96

    @pytest.mark.slow
    def test_refusals_come_through_and_the_cache_stays_inside(self, served):
        post = served.http.post
        assert post("/v1/completions", json={"prompt": "a", "top_q": 1}).status_code == 400
        assert post("/v1/completions", json={}, headers={"Authorization": ""}).status_code == 401
        assert post("/v1/kv/read", json={}).status_code == 404

    @pytest.mark.slow
    def test_a_lost_prefill_pool_loses_no_request(self, served, alone):
        (replica,) = descendants("ServeReplica:default:Prefill")
        replica.kill()
        model = Path(served.model)
        with moved(model, model.with_name("away")):  # so that no replica can take its place
            for body in (completion(8), completion(9)):
                got = ask(served.http, body)
                assert (got.bits, got.cached) == (ask(alone, body).bits, 0)
        seeds = itertools.count(10)
        wait_until(lambda: ask(served.http, completion(next(seeds))).cached)


@pytest.mark.slow
def test_a_data_job_answers_each_row_once_though_an_actor_is_killed(cluster, tiny):
    rows = [
        {"id": index, "prompt": f"row {index}", "sampling_params": {"seed": index}}
        for index in range(1000)
    ]
    bad = [{"id": 1000, "prompt": "", "sampling_params": {"seed": 0}}]
    params = SamplingParams(max_tokens=12)
    dataset = ray.data.from_items(rows + bad, override_num_blocks=40)
    dataset = dataset.map(lambda row: row)  # which needs a CPU too
    answered = generate(dataset, str(tiny()), params, num_replicas=2, num_threads=1, batch_size=25)

    results = []
    for row in answered.iter_rows():
        if not results:
            descendants("_Generate")[0].kill()
        results.append(row)
    *results, refused = sorted(results, key=lambda row: row["id"])
    expected = Engine(tiny()).generate(
        [row["prompt"] for row in rows], [params.replace(seed=i) for i in range(1000)]
    )
    got = [(row["id"], row["generated_text"], list(row["generated_token_ids"])) for row in results]
    assert got == [
        (index, result.outputs[0].text, result.outputs[0].token_ids)
        for index, result in enumerate(expected)
    ]
    assert refused["finish_reason"] == "error" and "empty" in refused["error"]


def test_the_data_stage_takes_messages_and_fails_a_bad_row_alone(tiny):
    table = pyarrow.Table.from_pylist(
        [
            {"prompt": None, "messages": HI, "sampling_params": None},
            {"prompt": "a", "messages": None, "sampling_params": {"max_tokens": 2}},
            {"prompt": "a", "messages": None, "sampling_params": {"n": 2}},
            {"prompt": "a", "messages": None, "sampling_params": {"sed": 2}},
            {"prompt": None, "messages": None, "sampling_params": None},
        ]
    )
    stage = _Generate(EngineConfig(model=str(tiny())), greedy(5))
    engine = Engine(tiny())
    talk, short, *bad = stage(table).to_pylist()
    assert talk["generated_text"] == engine.chat(HI, greedy(5))[0].outputs[0].text
    assert short["generated_token_ids"] == reply(engine, "a", greedy(2)).token_ids
    causes = ["one reply", "did you mean 'seed'", "a prompt or messages"]
    for row, cause in zip(bad, causes, strict=True):
        assert cause in row["error"]
    with pytest.raises(InvalidInputError, match="already has a column"):
        stage(stage(table))


def test_the_data_stage_applies_adapters(tiny, adapter):
    def answers(names, **config):
        table = pyarrow.Table.from_pylist([{"prompt": "a", "model": name} for name in names])
        rows = _Generate(EngineConfig(**config), greedy(8))(table).to_pylist()
        return [row["error"] or row["generated_token_ids"] for row in rows]

    base = str(tiny())
    plain, tuned = (reply(Engine(model), "a", greedy(8)).token_ids for model in (base, adapter))
    assert plain != tuned
    names = [None, "tuned", base, "other"]
    *answered, unknown = answers(names, model=base, lora_modules={"tuned": adapter})
    assert answered == [plain, tuned, plain]
    assert "'other' is not served" in unknown
    assert answers(names, model=adapter) == [tuned] * 4


def test_a_busy_replica_is_passed_over_and_a_lost_one_moves_only_its_own_prefixes():
    prefixes = [bytes([index]) for index in range(60)]
    idle = dict.fromkeys("abc", 0)
    homes = {prefix: favourite(prefix, idle) for prefix in prefixes}
    assert set(homes.values()) == set("abc")
    for loads in (idle | {"a": 9}, {"b": 0, "c": 8}):
        for prefix, home in homes.items():
            assert (favourite(prefix, loads) == home) == (home != "a")
    assert prefix_of(b'{"n": 1, "prompt": "x"}') == b'"x"'
    assert prefix_of(b"[") == prefix_of(b"{}") == b""


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"port": 1}, "http_options"),
        ({"control_folder": "."}, "control_folder cannot be used on Ray Serve"),
        ({"served_model_name": "a", "lora_modules": {"a": "b"}}, "served model's name"),
        ({"num_replica": 2}, "did you mean 'num_replicas'"),
        ({"kv_role": "kv_both"}, "give prefill"),
        ({"kv_timeout": 1}, "kv_timeout needs"),
        ({"prefill": {"num_replica": 2}}, "did you mean 'num_replicas'"),
        ({"prefill": 2}, "prefill"),
        ({"num_replicas": 0}, "num_replicas=0"),
        ({"device": "cuda:1"}, "Ray hands out the cards"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(args, cause):
    with pytest.raises(InvalidInputError, match=cause):
        build_app(args)
