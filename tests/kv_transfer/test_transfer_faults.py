"""Whatever goes wrong with a transfer, the reply is right and no block stays held."""

import contextlib
import json
import socket
import threading

import pytest
import safetensors.torch

import tiny_checkpoints
import tiny_loras
from helpers import is_idle
from microengine import InvalidInputError
from serving import serving
from two_legs import (
    ENGINE,
    FIRST_LEG,
    ask,
    assert_all_free,
    completion,
    first_leg,
    metric,
    pair,
    relay_to,
    send_whole,
    url_of,
)


@pytest.fixture(scope="module")
def expected(tiny):
    with serving(tiny(), ENGINE | {"enable_prefix_caching": False}) as alone:
        yield lambda body: ask(alone.http, body | {"kv_transfer_params": None}).bits


@pytest.fixture
def servers(tiny):
    """A lease here outlasts the test, so what is freed was freed on purpose."""
    with pair(tiny(), kv_lease_seconds=600) as servers:
        yield servers


def assert_computed_here(consumer, body, bits, reason):
    got = ask(consumer.http, body)
    assert (got.bits, got.cached) == (bits, 0)
    assert (
        metric(consumer.http, f'reason="{reason}"') == metric(consumer.http, "fallbacks_total") == 1
    )


def cut(handler, content):
    handler.wfile.write(content[: len(content) // 2])


def flip_a_bit(handler, content):
    handler.wfile.write(content[:99] + bytes([content[99] ^ 1]) + content[100:])


def send_nothing(handler, content):
    pass


@pytest.mark.grid
@pytest.mark.parametrize("send", [cut, flip_a_bit, send_nothing])
def test_a_spoiled_body(servers, expected, send, caplog):
    servers.relay.send = send
    body = first_leg(servers.producer.http, completion(1))
    assert_computed_here(servers.consumer, body, expected(body), "corrupt")
    assert "computing a prompt here" in caplog.text
    assert_all_free(servers.producer, servers.consumer)


def test_the_answer_to_an_earlier_read(servers, expected):
    sent = []

    def replay(handler, content):
        sent.append(content)
        handler.wfile.write(sent[0])

    servers.relay.send = replay
    assert ask(servers.consumer.http, first_leg(servers.producer.http, completion(1))).cached
    body = first_leg(servers.producer.http, completion(2))
    assert_computed_here(servers.consumer, body, expected(body), "corrupt")


@contextlib.contextmanager
def stalled(relay):
    """Has reads stop halfway. It gives an event that is set once one has."""
    has_stalled, is_over = threading.Event(), threading.Event()

    def stall(handler, content):
        cut(handler, content)
        has_stalled.set()
        is_over.wait()

    relay.send = stall
    try:
        yield has_stalled
    finally:
        relay.send = send_whole
        is_over.set()


def test_a_slow_producer(tiny, expected):
    with pair(tiny(), kv_timeout=0.5, kv_lease_seconds=5) as servers, stalled(servers.relay):
        body = first_leg(servers.producer.http, completion(1))
        assert_computed_here(servers.consumer, body, expected(body), "timeout")
        assert_all_free(servers.producer, servers.consumer)


def test_steps_go_on_during_a_transfer_whose_client_then_leaves(tiny, expected):
    with (
        pair(tiny(), kv_timeout=600, kv_lease_seconds=600) as servers,
        stalled(servers.relay) as has_stalled,
    ):
        body = json.dumps(first_leg(servers.producer.http, completion(1)))
        head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
        with socket.create_connection(servers.consumer.address) as client:
            client.sendall((head + body).encode())
            assert has_stalled.wait(60)
            assert ask(servers.consumer.http, completion(2)).bits == expected(completion(2))
            assert not is_idle(servers.consumer.core)
        assert_all_free(servers.producer, servers.consumer)
        assert ask(servers.consumer.http, completion(1)).bits == expected(completion(1))


def test_a_client_that_leaves_between_the_legs_and_a_lapsed_lease(tiny, expected):
    with pair(tiny(), kv_lease_seconds=0.3) as servers:
        body = first_leg(servers.producer.http, completion(1))
        assert_all_free(servers.producer)
        assert metric(servers.producer.http, "kv_leases") == 0
        assert_computed_here(servers.consumer, body, expected(body), "not_held")
        assert_all_free(servers.consumer)


def test_abandoned_leases_give_way_to_new_ones(servers, expected):
    bodies = [first_leg(servers.producer.http, completion(seed)) for seed in range(30)]
    stats = servers.producer.core.stats()
    assert stats["total_blocks"] // 2 <= stats["free_blocks"] < stats["total_blocks"]
    assert_computed_here(servers.consumer, bodies[0], expected(bodies[0]), "not_held")
    assert ask(servers.consumer.http, bodies[-1]).cached == 96


def test_a_lease_outlasts_traffic_that_reuses_every_other_block(servers, expected):
    body = first_leg(servers.producer.http, completion(0))
    for seed in range(1, 30):
        ask(servers.producer.http, completion(seed))
    got = ask(servers.consumer.http, body)
    assert (got.bits, got.cached) == (expected(body), 96)


def flipped(folder):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    name = "model.layers.0.self_attn.k_proj.weight"
    return {name: tensors[name].flip(0)}


@pytest.mark.grid
@pytest.mark.parametrize(
    ("engine", "cause"),
    [
        ({"dtype": "bfloat16"}, "dtype"),
        ({"quantization": "int8"}, "dtype"),
        ({"cpu_kernels": "reference"}, "kernels"),
        ({"block_size": 32}, "block_size"),
        ("config", "config"),
        ("weights", "weights"),
    ],
    ids=str,
)
def test_a_producer_that_differs(tiny, folder, expected, engine, cause, caplog):
    if engine == "config":
        tiny_checkpoints.edit_json(folder / "config.json", rms_norm_eps=0.1)
    options = ENGINE | (engine if isinstance(engine, dict) else {})
    with (
        serving(folder, options, kv_role="kv_producer", kv_lease_seconds=600) as producer,
        serving(tiny(), ENGINE, kv_role="kv_consumer", kv_peers=[url_of(producer)]) as consumer,
    ):
        if engine == "weights":
            producer.internals.control.update_weights(flipped(folder)).result()
        body = first_leg(producer.http, completion(1))
        assert_computed_here(consumer, body, expected(body), "mismatch")
        assert cause in caplog.text.partition("differ in:")[2]
        assert_all_free(producer, consumer)


def test_the_same_files_under_another_path_do_not_differ(tiny, folder):
    with (
        serving(folder, ENGINE | {"num_threads": 1}, kv_role="kv_producer") as producer,
        serving(tiny(), ENGINE, kv_role="kv_consumer", kv_peers=[url_of(producer)]) as consumer,
    ):
        assert ask(consumer.http, first_leg(producer.http, completion(1))).cached == 96


def test_weights_that_change_between_the_legs(servers, tiny):
    """Both servers have the new weights by then, but the cache was made with the old."""
    body = first_leg(servers.producer.http, completion(1))
    for server in (servers.producer, servers.consumer):
        server.internals.control.update_weights(flipped(tiny())).result()
    bits = ask(servers.producer.http, completion(1)).bits
    assert_computed_here(servers.consumer, body, bits, "mismatch")
    assert ask(servers.consumer.http, first_leg(servers.producer.http, completion(2))).cached == 96
    assert_all_free(servers.producer, servers.consumer)


def test_a_producer_that_slept_between_the_legs(servers, expected):
    body = first_leg(servers.producer.http, completion(1))
    servers.producer.internals.control.sleep(1).result()
    servers.producer.internals.control.wake_up(None).result()
    assert_computed_here(servers.consumer, body, expected(body), "not_held")
    assert_all_free(servers.producer, servers.consumer)


@pytest.mark.grid
@pytest.mark.parametrize(
    "changes", [completion(2), completion(1, length=50), {"cache_salt": "a"}, {"model": "tuned"}]
)
def test_an_offer_for_another_request(tiny, tmp_path, changes):
    engine = {"lora_modules": {"tuned": str(tiny_loras.save(tiny(), tmp_path))}}
    with pair(tiny(), engine, kv_lease_seconds=600) as servers:
        body = first_leg(servers.producer.http, completion(1)) | changes
        bits = ask(servers.producer.http, completion(1) | changes).bits
        assert_computed_here(servers.consumer, body, bits, "mismatch")
        assert_all_free(servers.producer, servers.consumer)


def test_a_request_cannot_name_a_server(servers, tiny, expected):
    with (
        serving(tiny(), ENGINE, kv_role="kv_producer") as stranger,
        relay_to(url_of(stranger)) as door,
    ):
        body = first_leg(stranger.http, completion(1))
        port = int(door.url.rpartition(":")[2])
        body["kv_transfer_params"] |= {"remote_host": "127.0.0.1", "remote_port": port}
        assert_computed_here(servers.consumer, body, expected(body), "unreachable")
        body["kv_transfer_params"]["remote_engine_id"] = door.url
        ask(servers.consumer.http, body | completion(2))
        assert door.paths == []


def test_a_wrong_handle(servers, expected):
    body = first_leg(servers.producer.http, completion(1))
    (offer,) = body["kv_transfer_params"]["remote_offers"]
    (again,) = first_leg(servers.producer.http, completion(1))["kv_transfer_params"][
        "remote_offers"
    ]
    assert offer["handle"] != again["handle"] and len(offer["handle"]) > 40
    offer["handle"] = offer["handle"][::-1]
    assert_computed_here(servers.consumer, body, expected(body), "not_held")


def test_fetching_needs_the_api_key(tiny):
    with pair(tiny(), api_key="key") as servers:
        for route in ("engine", "read", "release"):
            assert servers.producer.http.post(f"/v1/kv/{route}", json={}).status_code == 401
        for server in (servers.producer, servers.consumer):
            server.http.headers["x-api-key"] = "key"
        assert ask(servers.consumer.http, first_leg(servers.producer.http, completion(1))).cached


def test_reads_that_ask_for_too_much(servers):
    body = first_leg(servers.producer.http, completion(1))
    assert ask(servers.consumer.http, body).cached
    (offer,) = first_leg(servers.producer.http, completion(1))["kv_transfer_params"][
        "remote_offers"
    ]
    read = servers.relay.reads[0] | {"handle": offer["handle"]}
    for changes, status in [
        ({}, 200),
        ({"indices": [6]}, 409),
        ({"indices": [-1]}, 409),
        ({"indices": [0] * 100_000}, 409),
        ({"kind": "states"}, 409),
        ({"identity": {}}, 409),
        ({"indices": []}, 400),
    ]:
        assert servers.producer.http.post("/v1/kv/read", json=read | changes).status_code == status


def test_calls_that_a_server_cannot_honour(servers, tiny):
    with serving(tiny()) as plain:
        for server, fields, cause in [
            (plain, {"kv_transfer_params": FIRST_LEG}, "kv_producer or kv_both"),
            (servers.consumer, {"kv_transfer_params": FIRST_LEG}, "kv_producer or kv_both"),
            (servers.producer, {"kv_transfer_params": {"do_remote_prefill": True}}, "kv_consumer"),
            (servers.producer, {"kv_transfer_params": FIRST_LEG, "stream": True}, "streamed"),
            (servers.consumer, {"kv_transfer_params": {"remote_offers": 1}}, "remote_offers"),
        ]:
            response = server.http.post("/v1/completions", json=completion(1) | fields)
            assert response.status_code == 400
            assert cause in response.json()["error"]["message"]
        assert plain.http.get("/v1/kv/engine").status_code == 404
        assert ask(plain.http, completion(1, kv_transfer_params={})).bits


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--kv-role kv_consumer", "needs kv_peers"),
        ("--kv-role kv_producer --kv-peers http://127.0.0.1:1", "kv_peers needs kv_role"),
        ("--kv-role kv_both --kv-peers 127.0.0.1:1", "http://HOST:PORT"),
        ("--kv-role kv_both --kv-peers http://127.0.0.1:99999", "http://HOST:PORT"),
        ("--kv-role kv_both --kv-peers http://127.0.0.1:1/v1", "leave out the /v1"),
        ("--kv-role kv_producer --no-enable-prefix-caching", "needs prefix caching"),
        ("--kv-role kv_producer --kv-timeout 1", "kv_timeout needs kv_role"),
        ("--kv-lease-seconds 1", "kv_lease_seconds needs kv_role"),
    ],
)
def test_bad_flags(run, tiny, flags, cause):
    status, _, errors = run("serve", tiny(), "--port", 0, *flags.split())
    assert status == 2
    assert cause in errors


def test_a_model_on_transformers_modules_is_refused(family):
    with (
        pytest.raises(InvalidInputError, match="needs a native model"),
        serving(family("cohere"), kv_role="kv_producer"),
    ):
        pass
