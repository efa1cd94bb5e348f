"""Every kind of cache travels, and the reply is that of one server."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tiny_loras
from family_cases import ask as ask_about
from serving import serving
from two_legs import (
    ENGINE,
    ask,
    assert_all_free,
    chat,
    completion,
    first_leg,
    metric,
    pair,
    text,
    url_of,
)

ALONE = ENGINE | {"enable_prefix_caching": False, "speculation": "off"}
MTP = {"speculation": "mtp", "num_speculative_tokens": 3}


@pytest.fixture(scope="module")
def dense(tiny):
    with pair(tiny()) as servers, serving(tiny(), ALONE) as servers.alone:
        yield servers


@pytest.mark.grid
@pytest.mark.parametrize(
    ("name", "engine"),
    [
        ("llama", {}),
        ("llama", {"quantization": "int8", "block_size": 32}),
        ("llama", {"cpu_kernels": "reference", "dtype": "float32", "max_num_batched_tokens": 16}),
        ("llama", {"tensor_parallel_size": 2, "num_threads": 1}),
        ("gemma3", {}),
        ("gpt_oss", {}),
        ("deepseek_v3", MTP),
        ("qwen3_next", MTP),
        ("qwen3_next", {"speculation": "off"}),
        *((name, {}) for name in ("gemma4_edge", "lfm3", "nemotron_h", "qwen4_exp")),
        ("qwen3_next", MTP | {"tensor_parallel_size": 2, "num_threads": 1}),
    ],
    ids=str,
)
def test_each_kind_of_cache(tiny, family, name, engine):
    model = tiny(dtype=torch.bfloat16) if name == "llama" else family(name, torch.bfloat16)
    bodies = [completion(1), chat(2, stream=True), completion(3, length=64, temperature=0)]
    if engine.get("cpu_kernels") == "reference":  # which is exact only for the same chunks
        bodies = [completion(1)]
        engine |= {"speculation": "off"}
    with serving(model, ENGINE | engine | {"enable_prefix_caching": False}) as alone:
        expected = [ask(alone.http, body).bits for body in bodies]

    with pair(model, engine) as servers:
        for body, bits in zip(bodies, expected, strict=True):
            second = first_leg(servers.producer.http, body)
            (offer,) = second["kv_transfer_params"]["remote_offers"]
            got = ask(servers.consumer.http, second)
            assert got.bits == bits
            assert got.cached == offer["num_tokens"] >= 32
        assert metric(servers.consumer.http, "fallbacks_total") == 0
        assert_all_free(servers.producer, servers.consumer)


def test_an_mtp_head_drafts_as_it_does_on_one_server(family):
    model = family("qwen3_next")
    counts = ["draft_tokens", "accepted_tokens"]
    body = completion(1, max_tokens=60, temperature=0)
    with serving(model, ENGINE | MTP) as alone, pair(model, MTP) as servers:
        ask(alone.http, body)
        ask(servers.consumer.http, first_leg(servers.producer.http, body))
        wanted, got = ([s.core.stats()[name] for name in counts] for s in (alone, servers.consumer))
    assert got == wanted
    assert wanted[0] > 0


def test_a_prompt_with_an_image(family):
    model = family("qwen3_5")
    body = chat(1, messages=ask_about(["image"], text=text(1)))
    with serving(model, ALONE) as alone, pair(model) as servers:
        got = ask(servers.consumer.http, first_leg(servers.producer.http, body))
        assert got.bits == ask(alone.http, body).bits
        assert got.cached >= 96

        other = chat(1, messages=ask_about(["image"], seed=1, text=text(1)))
        second = first_leg(servers.producer.http, other)
        third = chat(1, messages=ask_about(["image"], seed=2, text=text(1)))
        assert ask(servers.consumer.http, second | third).bits == ask(alone.http, third).bits
        assert metric(servers.consumer.http, 'reason="mismatch"') == 1


def test_an_adapters_cache(tiny, tmp_path):
    engine = {"lora_modules": {"tuned": str(tiny_loras.save(tiny(), tmp_path))}}
    body = completion(1, model="tuned")
    with serving(tiny(), ALONE | engine) as alone, pair(tiny(), engine) as servers:
        got = ask(servers.consumer.http, first_leg(servers.producer.http, body))
        assert (got.bits, got.cached) == (ask(alone.http, body).bits, 96)


def test_only_the_blocks_that_the_consumer_lacks_are_fetched(dense):
    ask(dense.consumer.http, completion(10, length=50))
    dense.relay.reads.clear()
    for _ in range(2):
        got = ask(dense.consumer.http, first_leg(dense.producer.http, completion(10)))
        assert got.cached == 96
        assert [read["indices"] for read in dense.relay.reads] == [[3, 4, 5]]


def test_several_prompts_and_choices(dense):
    body = completion(11, prompt=[text(11), "short", text(12, 70)], n=2)
    got = ask(dense.consumer.http, first_leg(dense.producer.http, body))
    assert (got.bits, got.cached) == (ask(dense.alone.http, body).bits, 96 + 64)
    assert_all_free(dense.producer, dense.consumer)


@pytest.mark.parametrize("length", [1, 15, 16, 17, 31, 32, 33])
def test_prompts_around_the_edge_of_a_block(dense, length):
    body = completion(100 + length, length)
    got = ask(dense.consumer.http, first_leg(dense.producer.http, body))
    assert (got.bits, got.cached) == (ask(dense.alone.http, body).bits, (length - 1) // 16 * 16)
    assert metric(dense.consumer.http, "fallbacks_total") == 0


def test_a_scored_prompt_is_read_by_the_consumer(dense):
    body = completion(13, prompt_logprobs=1)
    second = first_leg(dense.producer.http, body)
    got, wanted = (
        server.http.post("/v1/completions", json=sent).json()["choices"]
        for server, sent in [(dense.consumer, second), (dense.alone, body)]
    )
    assert got == wanted
    assert_all_free(dense.producer, dense.consumer)


@pytest.mark.grid
@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3_next"])
def test_a_crowd_that_does_not_fit_in_either_pool(tiny, family, name):
    model = tiny() if name == "llama" else family(name)
    bodies = [completion(seed, length=40 + 7 * seed, stream=seed % 2 == 0) for seed in range(16)]
    with serving(model, ALONE) as alone:
        expected = [ask(alone.http, body).bits for body in bodies]

    with pair(model, {"num_kv_blocks": 40, "max_num_seqs": 4}) as servers:

        def both_legs(body):
            return ask(servers.consumer.http, first_leg(servers.producer.http, body)).bits

        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(both_legs, bodies)) == expected
        assert metric(servers.consumer.http, "kv_transfers_total") > 0
        assert_all_free(servers.producer, servers.consumer)


def test_a_server_with_both_roles_chooses_among_its_peers(dense, tiny):
    with contextlib.ExitStack() as stack:
        other = stack.enter_context(serving(tiny(), ENGINE, kv_role="kv_producer"))
        peers = [f"{url_of(other)},{url_of(dense.producer)}"]
        both = stack.enter_context(serving(tiny(), ENGINE, kv_role="kv_both", kv_peers=peers))
        last = stack.enter_context(
            serving(tiny(), ENGINE, kv_role="kv_consumer", kv_peers=[url_of(both)])
        )
        for seed, (source, target) in enumerate(
            [(dense.producer, both), (other, both), (both, last)]
        ):
            body = completion(20 + seed)
            got = ask(target.http, first_leg(source.http, body))
            assert (got.bits, got.cached) == (ask(dense.alone.http, body).bits, 96)
