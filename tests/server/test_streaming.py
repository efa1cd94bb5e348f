"""The shortcuts that a streamed token takes change nothing that a client or a scraper sees."""

import asyncio
import contextlib
import re
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry, Histogram

from helpers import greedy, is_idle, make_requests, wait_until
from microengine import CompletionOutput, EngineConfig
from microengine.api.serving import ServingEngine
from microengine.server import metrics, transport
from microengine.server.service.events import Event
from serving import HI, serving

ID_AND_TIME = re.compile(rb'"id":"[^"]*"|"created":\d+')
BODIES = {"completions": {"prompt": "abc", "echo": True}, "chat/completions": {"messages": HI}}


@pytest.fixture(scope="module")
def server(tiny):
    # The name is the template's own placeholder.
    with serving(tiny(), served_model_name="\0") as server:
        yield server


@pytest.fixture(scope="module")
def engine(tiny):
    config = EngineConfig(model=str(tiny()), max_model_len=2048, speculation="off")
    with contextlib.closing(ServingEngine(config)) as engine:
        yield engine


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize("options", [{}, {"include_usage": True}])
def test_a_template_gives_the_bytes_of_the_whole_encoding(server, monkeypatch, route, options):
    body = BODIES[route] | {"stream": True, "stream_options": options, "n": 2, "seed": 0}
    body |= {"max_tokens": 60, "ignore_eos": True}

    def events():
        content = server.http.post(f"/v1/{route}", json=body).content
        return sorted(ID_AND_TIME.sub(b"", content).split(b"\n\n"))

    templated = events()
    monkeypatch.setattr(Event, "is_only_text", lambda _: False)
    assert len(templated) > 60
    assert templated == events()


def test_writes_go_at_once_and_keep_their_order_behind_a_full_buffer():
    sent = []
    has_room = asyncio.Event()

    async def send(message):
        await has_room.wait()
        sent.append(message["body"])

    async def write():
        async with asyncio.TaskGroup() as tasks:
            writer = transport._Writer(send, tasks, max_backlog=1000)
            has_room.set()
            writer.write(b"a")
            assert sent == [b"a"]

            has_room.clear()
            writer.write(b"b")
            await asyncio.sleep(0)
            writer.write(b"c")
            has_room.set()
            writer.write(b"d")
            assert sent == [b"a"]
        writer.write(b"e")

    asyncio.run(write())
    assert sent == [b"a", b"b", b"cd", b"e"]


async def run(engine, requests, receive):
    with engine.thread.running(requests, receive) as ended:
        await ended


def test_a_loop_that_fell_behind_gets_the_steps_together(engine):
    requests = make_requests(engine, [1, 2], greedy(8))
    updates = []

    async def fall_behind():
        running = asyncio.create_task(run(engine, requests, updates.append))
        await asyncio.sleep(0)
        wait_until(lambda: requests[0].finished)
        await running

    asyncio.run(fall_behind())
    assert [len(update) for update in updates] == [8]


def test_an_error_in_one_receiver_ends_only_its_own_requests(engine):
    failing = make_requests(engine, [1, 2], greedy(2000))
    sound = make_requests(engine, [3], greedy(8))
    received = []

    async def run_both():
        runs = [run(engine, failing, lambda _: 1 / 0), run(engine, sound, received.extend)]
        return await asyncio.gather(*runs, return_exceptions=True)

    error, result = asyncio.run(run_both())
    wait_until(lambda: is_idle(engine))
    assert isinstance(error, ZeroDivisionError)
    assert len(failing[0].sampling.output) < 2000
    assert (result, len(received)) == (None, 8)


def test_a_loop_that_closes_with_a_delivery_due_aborts_its_requests(engine):
    deltas = engine.stream([1, 2], greedy(2000))
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(anext(deltas))
        (request,) = engine.core.scheduler.running
        delivered = len(request.sampling.output)
        wait_until(lambda: len(request.sampling.output) > delivered + 1)
    wait_until(lambda: request.finished)
    assert len(request.sampling.output) < 2000


def test_token_gaps_are_counted_as_prometheus_counts_them(engine):
    name = "vllm:inter_token_latency_seconds"
    ours = metrics.Metrics(engine, "m")
    registry = CollectorRegistry()
    theirs = Histogram(name, "", ["model_name"], registry=registry, buckets=metrics._BUCKET_SECONDS)
    for gap in [0.0, 0.001, 0.0011, 0.25, 0.25, 749.0, 1e4]:
        ours.observe(SimpleNamespace(), CompletionOutput(text="", token_ids=[1]), gap, 0.0)
        theirs.labels("m").observe(gap)

    (family,) = [family for family in ours.registry.collect() if family.name == name]
    (expected,) = registry.collect()
    assert family.samples[:-1] == expected.samples[:-1]
    assert family.samples[-1].name == expected.samples[-1].name == f"{name}_created"
