"""Signals, fork and close leave an engine sound, or say clearly why not."""

import asyncio
import gc
import itertools
import os
import signal
import threading
import weakref

import pytest

from helpers import greedy, is_idle, reply, wait_until
from microengine import AsyncEngine, Engine, SamplingParams

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def on_signal():
    previous = {}

    def on_signal(number, handler):
        previous[number] = signal.signal(number, lambda *_: handler())

    yield on_signal
    for number, handler in previous.items():
        signal.signal(number, handler)


def signal_at(monkeypatch, owner, name, number, turn=3):
    original = getattr(owner, name)
    turns = itertools.count()

    def signalling(*arguments, **options):
        result = original(*arguments, **options)
        if next(turns) == turn:
            signal.raise_signal(number)
        return result

    monkeypatch.setattr(owner, name, signalling)


def time_out():
    raise TimeoutError


@pytest.mark.parametrize("number", [signal.SIGALRM, signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("place", ["forward", "reserve", "publish"])
def test_a_handler_that_raises_reaches_the_caller(engine, monkeypatch, on_signal, number, place):
    expected = reply(engine, "abc", greedy(30))
    on_signal(number, time_out)
    handler = signal.getsignal(number)
    core = engine.internals.core
    signal_at(
        monkeypatch, core.runner if place == "forward" else core.scheduler.pool, place, number
    )
    with pytest.raises(TimeoutError):
        engine.generate(["abc", "de"], greedy(300))
    assert is_idle(engine) and signal.getsignal(number) is handler
    assert reply(engine, "abc", greedy(30)) == expected


def test_a_handler_may_close_the_engine(engine, monkeypatch, on_signal):
    on_signal(signal.SIGTERM, engine.close)
    signal_at(monkeypatch, engine.internals.core.runner, "forward", signal.SIGTERM)
    assert reply(engine, "abc", greedy(300)).error == "the engine is closed"


def test_a_logits_processor_may_close_the_engine(engine):
    params = greedy(300, logits_processors=[lambda ids, logits: engine.close()])
    assert reply(engine, "abc", params).error == "the engine is closed"


def test_a_handler_may_close_an_async_engine(tiny, on_signal):
    engine = AsyncEngine(tiny())
    on_signal(signal.SIGTERM, engine.close)

    async def read():
        async for delta in engine.stream("abc", greedy(2000)):
            signal.raise_signal(signal.SIGTERM)
            if delta.finish_reason:
                return delta.error

    assert asyncio.run(read()) == "the engine is closed"


def in_a_child(check):
    child = os.fork()
    if child == 0:
        signal.alarm(60)
        try:
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


def test_an_async_engine_says_why_it_cannot_run_after_a_fork(tiny):
    engine = AsyncEngine(tiny())

    def is_refused():
        with pytest.raises(RuntimeError, match="before a fork"):
            asyncio.run(engine.generate("abc", greedy(3)))
        engine.close()
        return True

    assert in_a_child(is_refused)
    assert asyncio.run(engine.generate("abc", greedy(3)))[0].outputs[0].finish_reason == "length"
    engine.close()


def test_a_blocking_engine_runs_after_a_fork(tiny):
    params = SamplingParams(seed=1, structured_outputs={"regex": "[a-z]{9}"})
    with Engine(tiny()) as engine:
        expected = reply(engine, "abc", params)
        assert in_a_child(lambda: reply(engine, "abc", params) == expected)


def test_an_async_engine_that_is_dropped_is_freed(tiny):
    before = set(threading.enumerate())
    engine = AsyncEngine(tiny())
    (thread,) = [each for each in set(threading.enumerate()) - before if each.name == "microengine"]
    asyncio.run(engine.generate("abc", greedy(3)))
    model = weakref.ref(engine.internals.core.runner.model)
    del engine
    wait_until(lambda: not thread.is_alive())
    gc.collect()
    assert model() is None
