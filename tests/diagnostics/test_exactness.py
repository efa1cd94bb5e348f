"""The Triton path is exact, and the start-up check notices planted kernels that are not."""

import logging

import pytest
import torch

from helpers import PLAIN, greedy, random_prompts, replies, reply
from microengine import Engine, InvalidInputError
from schedules import alone, mixed_params

pytest.importorskip("triton")

SMALL = {"dtype": "float32", "max_num_seqs": 3}


@pytest.fixture
def start(tiny, interpreted_triton, caplog):
    """Starts an engine on the Triton kernels, and returns it with what it logged."""

    def start(**options):
        model = tiny("qwen3", num_hidden_layers=1, num_key_value_heads=1, num_attention_heads=2)
        with caplog.at_level(logging.INFO, "microengine"):
            return Engine(model, **SMALL | options), caplog.text

    return start


def plant(monkeypatch, module, name, spoil):
    """Passes every result of a kernel through `spoil`."""
    owner = pytest.importorskip(f"microengine_kernels.cuda.{module}")
    kernel = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: spoil(kernel(*args, **options)))


def follows_the_batch(result):
    return result.mul_(1 + 1e-6 * (len(result) > 8))


def cannot_compile(result):
    raise RuntimeError("ptxas is missing")


@pytest.mark.slow
def test_the_triton_path_is_exact_and_drafts_by_default(start):
    engine, log = start(max_num_batched_tokens=16)
    assert "triton kernels" in log and ", exact" in log and "speculation=ngram" in log
    prompts = [[1, 2] * 10, *random_prompts([3])]
    params = [each.replace(allowed_token_ids=[1, 2]) for each in mixed_params(2, 4)]
    engine.internals.core.overlaps = True
    together = replies(engine, prompts, params)
    plain, _ = start(**PLAIN)
    assert together == alone(plain, prompts, params)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda result: result.mul_(1.5), "fails its check (matmul: error"),
        (follows_the_batch, "fails its check (matmul, alone and batched"),
        (cannot_compile, "does not compile or run (RuntimeError: ptxas is missing)"),
    ],
)
def test_a_faulty_matmul_gives_way_to_the_vendors(start, monkeypatch, spoil, cause):
    expected = reply(start(exact=False)[0], [1, 2, 3], greedy(2, logprobs=1))
    plant(monkeypatch, "linear", "linear", spoil)
    engine, log = start()
    assert cause in log and "uses the vendor's and is not exact" in log
    assert not engine.internals.core.speculator
    assert reply(engine, [1, 2, 3], greedy(2, logprobs=1)) == expected


@pytest.mark.slow
def test_attention_that_follows_the_batch_is_reported(start, monkeypatch):
    plant(monkeypatch, "ops", "attend", follows_the_batch)
    engine, log = start()
    assert "The engine is not exact on cpu" in log and ", not exact" in log
    assert not engine.internals.core.speculator


@pytest.mark.slow
def test_a_tall_attention_tile_that_differs_gives_way_to_the_short_one(start, monkeypatch):
    backend = pytest.importorskip("microengine_kernels.cuda.ops")
    attend = backend.attend

    def tall_differs(qkv, cache, paging, *args, uniform_tiles, **options):
        result = attend(qkv, cache, paging, *args, uniform_tiles=uniform_tiles, **options)
        return result if paging.short_queries or uniform_tiles else result * (1 + 1e-6)

    monkeypatch.setattr(backend, "attend", tall_differs)
    _, log = start()
    assert "prompts take the slower, short ones" in log and ", exact" in log


def test_exact_false_never_runs_our_matmul(start, monkeypatch):
    plant(monkeypatch, "linear", "linear", cannot_compile)
    engine, log = start(exact=False)
    assert ", not exact" in log and "speculation=off" in log and "Our matmul" not in log
    assert reply(engine, [1, 2, 3], greedy(2)).finish_reason == "length"


def test_exact_false_is_refused_where_it_changes_nothing(tiny):
    with pytest.raises(InvalidInputError, match="exact=False has no effect on cpu"):
        Engine(tiny(), exact=False)


def test_doctor_finds_a_request_that_depends_on_its_batch(run, monkeypatch):
    from microengine.core.worker.runner import ModelRunner

    forward = ModelRunner.forward
    monkeypatch.setattr(
        ModelRunner, "forward", lambda *args: forward(*args) + 1e-3 * len(args[1].positions)
    )
    status, output, _ = run("doctor")
    wrong = [line for line in output.splitlines() if "WRONG" in line]
    assert status == 1 and len(wrong) == 1 and "a request, alone and batched" in wrong[0]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_card_passes_the_start_up_check(tiny, caplog, dtype):
    with caplog.at_level(logging.INFO, "microengine"):
        Engine(tiny("qwen3", dtype), gpu_memory_utilization=0.2).close()
    assert ", exact" in caplog.text, caplog.text
