"""The step loop, with a fake runner whose next token is always the last one plus one."""

import threading
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from helpers import greedy, wait_until
from microengine import CompletionOutput
from microengine.core.batch import AttentionState
from microengine.core.engine import EngineCore
from microengine.core.request import Request
from microengine.core.sampling.sampler import Sample
from microengine.core.sampling.state import SamplingState
from microengine.core.scheduler.blocks import BlockPool
from microengine.core.scheduler.scheduler import Scheduler
from microengine.core.worker.runner import LaunchedStep


class FakeRunner:
    is_asynchronous = False
    can_rewind = True
    failure = None

    def __init__(self):
        self.plans = []
        self.released = []

    def launch(self, plan, on_phase):
        self.plans.append(plan)
        sampling = [span for span in plan if span.samples]
        tokens = [span.sequence.token_ids[-1] + span.num_pending + 1 for span in sampling]
        samples = [Sample(token, None) for token in tokens]
        pending = SimpleNamespace(wait=lambda: samples)
        return LaunchedStep(plan, AttentionState.of(plan), pending)

    def recover(self, error):
        return str(error)

    def release(self, request):
        self.released.append(request)

    def close(self):
        pass


class TokensOnly:
    def __init__(self, fails_at=None):
        self.fails_at = fails_at

    def process(self, sample, is_stop, is_full):
        if sample.token == self.fails_at:
            raise ValueError("injected")
        reason = "length" if is_full else None
        return CompletionOutput(index=0, text="", token_ids=[sample.token], finish_reason=reason)

    def flush(self):
        return CompletionOutput(index=0, text="", token_ids=[])


@pytest.fixture(params=[False, True], ids=["in turn", "overlapped"])
def core(request):
    core = EngineCore(Scheduler(BlockPool(99, 4), 8, 64, Request.accept), FakeRunner())
    core.overlaps = request.param
    return core


def submit(core, prompt, max_tokens=3, **output):
    state = SamplingState(greedy(max_tokens), prompt)
    request = Request(state, 99, frozenset(), TokensOnly(**output))
    request.deltas = []
    request.listener = request.deltas.append
    core.submit([request])
    return request


def tokens(request):
    return [token for delta in request.deltas for token in delta.token_ids]


def drain(core):
    while core.step():
        pass


def test_it_takes_ids_and_gives_ids(core):
    requests = [submit(core, [1, 2]), submit(core, [7])]
    drain(core)
    assert list(map(tokens, requests)) == [[3, 4, 5], [8, 9, 10]]
    assert core.runner.released == requests


def test_an_output_processor_that_raises_fails_its_request_alone(core):
    bad, good = submit(core, [1], fails_at=3), submit(core, [1])
    drain(core)
    assert (tokens(bad), bad.deltas[-1].error) == ([2], "ValueError: injected")
    assert tokens(good) == [2, 3, 4] and not core.stop_reason


def test_a_call_runs_with_no_step_in_flight_and_its_error_is_its_own(core):
    request = submit(core, [1], 9)
    core.step()
    seen = core.call(lambda: (core.in_flight, tokens(request)))
    failed = core.call(lambda: 1 / 0)
    drain(core)
    assert seen.result() == (None, [2])
    assert isinstance(failed.exception(), ZeroDivisionError) and len(tokens(request)) == 9


def test_a_blocked_request_waits_in_the_scheduler_and_shares_its_futures_fate(core):
    core.barrier = opened = Future()
    first = submit(core, [1])
    core.step()
    core.barrier = broken = Future()
    second = submit(core, [1])
    assert not core.step() and core.scheduler.blocked == {first, second}

    opened.set_result(None)
    broken.set_exception(OSError("no disk"))
    drain(core)
    assert (tokens(first), second.deltas[-1].error) == ([2, 3, 4], "OSError: no disk")


@pytest.mark.parametrize("on_arrival", [True, False])
def test_a_connector_loads_a_prompt_and_hears_of_new_blocks(core, on_arrival):
    loading, asked, cached, finished = Future(), [], [], []

    def load(request, keys):
        asked[:] = keys
        return None if loading.done() else loading

    def on_cached(request, indices):
        cached.extend(request.block_keys[index] for index in indices)

    hooks = {"load": load, "on_cached": on_cached, "on_finish": finished.append}
    core.connect(SimpleNamespace(loads_on_arrival=on_arrival, **hooks))
    request = submit(core, list(range(9)))
    assert not core.step() and len(asked) == 2
    loading.set_result(None)
    drain(core)
    assert (cached, finished) == (asked, [request])


def test_an_idle_loop_takes_no_step_until_there_is_work(core):
    asked = []
    loop = threading.Thread(target=core.run_until, args=[lambda: asked.append(0) or core.closed])
    loop.start()
    wait_until(lambda: len(asked) == 2)
    loop.join(0.05)
    assert len(asked) == 2

    request = submit(core, [1])
    wait_until(lambda: request.finished)
    core.stop()
    loop.join()
