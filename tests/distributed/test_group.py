"""The order of a sum over ranks, and how a group ends."""

import functools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from microengine import Engine, EngineConfig
from microengine.distributed import group as module
from microengine.distributed.group import Group, Member
from microengine.distributed.roles import Leader
from microengine.startup.load import start
from microengine_kernels import cuda
from microengine_kernels.transfer import HOST


def lone_group():
    return Group(Member(torch.distributed.HashStore(), 0, 1, 0, 1), HOST, exact=True)


@pytest.mark.parametrize("scatter_bytes", [0, 1 << 30])
def test_a_sum_is_in_rank_order_however_it_travels(monkeypatch, scatter_bytes):
    monkeypatch.setattr(module, "SCATTER_BYTES", scatter_bytes)
    store = torch.distributed.HashStore()
    terms = torch.randn(3, 7, 11, generator=torch.Generator().manual_seed(0)).mul(5).exp()

    def total(rank):
        return Group(Member(store, rank, 3, rank, 3), HOST, exact=True).all_reduce(terms[rank])

    with ThreadPoolExecutor(3) as pool:
        for each in pool.map(total, range(3)):
            assert torch.equal(each, functools.reduce(torch.add, terms))


def test_graphs_are_dropped_before_the_group_is_aborted(tiny, monkeypatch):
    graphs = weakref.WeakSet()

    def record(work):
        graphs.add(work)
        return work

    monkeypatch.setattr(cuda, "graph_recorder", lambda device: record)
    group, alive = lone_group(), []
    group._backends["cuda"] = SimpleNamespace(abort=lambda: alive.append(len(graphs)))
    loaded = start(EngineConfig(model=str(tiny())), leader := Leader(lone_group(), None))
    loaded.runner.ranks = Leader(group, None)
    loaded.runner.record_graphs(loaded.runner.passes[0])
    assert graphs
    loaded.runner.recover(OSError("a rank was lost"))
    assert alive == [0]
    leader.close()


def test_an_abort_that_hangs_is_left_behind(monkeypatch):
    monkeypatch.setattr(module, "_ABORT_SECONDS", 0.01)
    group, forever = lone_group(), threading.Event()
    group._backends["cuda"] = SimpleNamespace(abort=forever.wait)
    group.close()
    assert "microengine-abort" in {thread.name for thread in threading.enumerate()}
    forever.set()


def test_each_set_of_graphs_has_a_recorder_of_its_own(tiny, monkeypatch):
    recorders = []
    monkeypatch.setattr(cuda, "graph_recorder", lambda device: recorders.append(0) or (lambda w: w))
    runner = Engine(tiny()).internals.core.runner
    runner.record_graphs(runner.passes[0])
    assert len(recorders) == 2
