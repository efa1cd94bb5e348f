"""A costly call takes no more memory than it must, and gives it back."""

import json
import platform
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import torch

from helpers import wait_until
from microengine import SamplingParams
from microengine.core.sampling.penalties import PenaltyEntries, PenaltyTable
from microengine.server import heap, transport, wire
from microengine.structured_output import compiler as grammar
from serving import serving

SCORED = {"prompt": [1] * 100, "prompt_logprobs": 20, "n": 4, "max_tokens": 1, "seed": 1}


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny(), max_request_bytes=8 << 20) as server:
        yield server


def complete(server, **fields):
    body = {"prompt": "a", "max_tokens": 1} | fields
    return server.http.post("/v1/completions", json=body, timeout=60)


def test_large_grammars_compile_one_at_a_time_and_small_ones_do_not_wait(server, monkeypatch):
    gate = threading.Event()
    began = []
    matcher = grammar.LLMatcher

    def held_if_large(vocabulary, source, **options):
        if "20000" in source:
            began.append(threading.current_thread())
            assert gate.wait(60)
        return matcher(vocabulary, source, **options)

    monkeypatch.setattr(grammar, "LLMatcher", held_if_large)
    with ThreadPoolExecutor(6) as pool:
        large = [pool.submit(complete, server, guided_regex="a{20000}") for _ in range(6)]
        wait_until(lambda: began and len(server.uvicorn.server_state.tasks) == 6)
        assert complete(server, guided_regex="b{9}").json()["choices"][0]["text"] == "b"
        assert len(began) == 1
        gate.set()
    assert [call.result().json()["choices"][0]["text"] for call in large] == ["a"] * 6
    assert began == began[:1] * 6


def test_a_schema_too_wide_to_compile_is_refused_without_trying(server, monkeypatch):
    monkeypatch.setattr(grammar.GrammarCompiler, "compile", None)
    schema = {"properties": {f"key{index}": {} for index in range(14_000)}}
    error = complete(server, guided_json=schema).json()["error"]
    assert error["param"] == "guided_json" and "optional properties" in error["message"]


def test_a_large_reply_goes_out_in_blocks(server, monkeypatch):
    sizes = []
    write = transport._write

    async def measured(send, data, **options):
        sizes.append(len(data))
        await write(send, data, **options)

    monkeypatch.setattr(transport, "_BLOCK_BYTES", 10_000)
    monkeypatch.setattr(transport, "_write", measured)
    response = complete(server, **SCORED)
    assert sum(sizes) == int(response.headers["content-length"]) > 400_000
    assert max(sizes) < 20_000
    assert [len(choice["prompt_logprobs"]) for choice in response.json()["choices"]] == [100] * 4


def test_pieces_add_up_to_the_json_and_copy_nothing_raw():
    shared = bytearray(b"[1,2]")
    value = {"é": [{"raw": msgspec.Raw(shared), "deep": {"a": [None]}}, {}, []], "b": 1.5}
    pieces = list(wire.json_pieces(value, depth=3))
    assert b"".join(pieces) == msgspec.json.encode(value)
    shared[1:2] = b"7"
    assert json.loads(b"".join(pieces))["é"][0]["raw"] == [7, 2]


@pytest.mark.grid
@pytest.mark.parametrize("fields", [SCORED, {"user": "a" * 50_000}, {"guided_regex": "a"}])
def test_memory_is_given_back_after_a_costly_call_only(tiny, monkeypatch, fields):
    threads = []
    monkeypatch.setattr(heap, "trim_heap", lambda: threads.append(threading.current_thread()))
    asked = []
    trim_soon = heap.HeapTrimmer.trim_soon
    monkeypatch.setattr(heap.HeapTrimmer, "trim_soon", lambda self: asked.append(trim_soon(self)))
    with serving(tiny(), max_request_bytes=8 << 20) as server:
        assert complete(server).status_code == 200
        wait_until(lambda: not server.uvicorn.server_state.tasks)
        assert asked == []

        assert complete(server, **fields).status_code == 200
        wait_until(lambda: threads)
        assert len(threads) == 1 and server.loop_thread not in threads


BUSY_THREADS = """
import threading, psutil
from microengine.server import heap

def work():
    held = b"a" * 20_000_000
    all_hold.wait()

heap.usable_cores = lambda: 2
heap.limit_arenas()
bytes(30_000_000)  # after this, glibc takes smaller ones from its heaps
before = psutil.Process().memory_info().rss
all_hold = threading.Barrier(8)
threads = [threading.Thread(target=work) for _ in range(8)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
heap.trim_heap()
print(psutil.Process().memory_info().rss - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the heaps are glibc's")
def test_each_thread_does_not_keep_a_heap_of_its_own(monkeypatch):
    def bytes_kept():
        return int(subprocess.check_output([sys.executable, "-c", BUSY_THREADS]))

    monkeypatch.delenv("MALLOC_ARENA_MAX", raising=False)
    assert bytes_kept() < 64 << 20
    monkeypatch.setenv("MALLOC_ARENA_MAX", "16")  # the operator's choice stands
    assert bytes_kept() > 128 << 20


def test_the_penalty_table_shrinks_and_keeps_what_is_left():
    def placed(entries):
        start = table.place(entries)
        table.write(*map(torch.from_numpy, table.take_changes()))
        return table.tensor[start : start + entries.num_entries].flatten().tolist()

    table = PenaltyTable(torch.device("cpu"))
    small = PenaltyEntries(SamplingParams(logit_bias={3: 1.0}))
    params = SamplingParams(logit_bias=dict.fromkeys(range(40_000), 1.0), presence_penalty=1)
    biases = PenaltyEntries(params)
    crowd = [biases.for_reply() for _ in range(20)]
    for entries in (small, *crowd, small, crowd[0]):
        assert placed(entries) == entries.values.tolist()

    for entries in crowd:
        table.release(entries)
    assert placed(small) == small.values.tolist() and len(table.tensor) < 1000
