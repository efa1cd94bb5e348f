import asyncio
import gc
import io
import os
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from helpers import (
    ALL_KERNELS,
    REAL_MODEL,
    count_steps,
    greedy,
    is_idle,
    random_prompts,
    replies,
    reply,
    wait_until,
)
from microengine import AsyncEngine, ContextLengthError, Engine, InvalidInputError, SamplingParams
from microengine.outputs import join_deltas
from tiny_checkpoints import edit_json

HI = [{"role": "user", "content": "Hi"}]


def test_real_text(real_engine):
    question = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
    output = real_engine.chat(question, SamplingParams(temperature=0))[0].outputs[0]
    assert "Paris" in output.text and "<|" not in output.text
    assert (output.finish_reason, output.token_ids[-1]) == ("stop", 2)


def test_every_form_of_prompt(engine):
    (text,) = engine.generate("abc", greedy(4))
    ids = text.prompt_token_ids
    assert (text.prompt, len(ids), text.outputs[0].finish_reason) == ("abc", 3, "length")
    for form in (
        ids,
        tuple(ids),
        numpy.array(ids),
        torch.tensor([ids]),
        [ids],
        ["abc"],
        list(numpy.array(ids)),
    ):
        assert [result.outputs for result in engine.generate(form, greedy(4))] == [text.outputs]
    mixed = replies(engine, ["abc", ids], [greedy(4), greedy(2)])
    assert [output.token_ids for output in mixed] == [
        text.outputs[0].token_ids,
        text.outputs[0].token_ids[:2],
    ]
    assert engine.generate([]) == []
    assert engine.chat([HI, HI], greedy(3)) == engine.chat(HI, greedy(3)) * 2


def test_a_stream_joins_to_the_whole_reply(engine):
    params = greedy(30, logprobs=1)
    assert join_deltas(list(engine.stream("abc", params))) == reply(engine, "abc", params)
    assert join_deltas(list(engine.stream(HI, params))) == engine.chat(HI, params)[0].outputs[0]


def test_closing_or_dropping_a_stream_aborts_it(engine):
    closed, dropped = engine.stream("abc", greedy(500)), engine.stream("abc", greedy(500))
    next(closed), next(dropped)
    assert not is_idle(engine)
    closed.close()
    del dropped
    assert is_idle(engine)


def test_an_open_stream_loses_nothing_while_other_calls_run(engine):
    stream = engine.stream("abc", greedy(20))
    first, whole = next(stream), reply(engine, "abc", greedy(20))
    assert join_deltas([first, *stream]) == whole


def test_calls_from_several_threads(engine):
    prompts = random_prompts(range(1, 13))
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda prompt: reply(engine, prompt, greedy(30)), prompts))
    assert outputs == replies(engine, prompts, greedy(30))


def test_stats(tiny):
    with Engine(tiny(), max_num_batched_tokens=4, num_kv_blocks=9, speculation="off") as engine:
        engine.generate([1] * 10, greedy(3))
        steps = {
            "SPEC_DECODE": 0,
            "PREFILL_NO_CACHE": 1,
            "DECODE_ONLY": 2,
            "PREFILL_CACHE_HIT": 1,
            "CHUNKED_PREFILL": 1,
        }
        counts = dict.fromkeys(
            ["preemptions", "cached_tokens", "draft_tokens", "accepted_tokens"], 0
        )
        assert engine.stats() == {"steps": steps, **counts, "free_blocks": 9, "total_blocks": 9}


@pytest.mark.parametrize(("terminal", "progress"), [(True, True), (True, False), (False, True)])
def test_the_progress_bar_needs_a_terminal(engine, monkeypatch, terminal, progress):
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    screen.isatty = lambda: terminal
    engine.generate(["a", "b"], greedy(2), progress=progress)
    assert "2/2" in screen.getvalue() if terminal and progress else not screen.getvalue()


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "prompt 1 is empty"),
        ([], "prompt 1 is empty"),
        ([1, 259], "holds 259, but the vocabulary's ids are 0 to 258"),
        ([-1], "holds -1"),
        ([1.0], "holds 1.0"),
        ([True], "holds True"),
        (None, "must be text or a list of token ids"),
        (b"abc", "must be text or a list of token ids"),
        ("a\udc80", "lone surrogate"),
        ([1] * 2048, "has 2048 tokens.*max_model_len=2048"),
    ],
)
def test_a_bad_prompt_is_refused_before_anything_runs(engine, prompt, cause):
    with pytest.raises(InvalidInputError, match=cause):
        engine.generate(["fine", prompt], greedy(2))
    assert count_steps(engine) == 0 and is_idle(engine)


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ([greedy(1)] * 2, "2 entries for 1 prompts"),
        ({"max_tokens": 1}, "must be a SamplingParams"),
        (greedy(1, stop_token_ids=[999]), "holds 999"),
    ],
)
def test_params_that_do_not_fit(engine, params, cause):
    with pytest.raises(InvalidInputError, match=cause):
        engine.generate("abc", params)


def test_the_context_is_cut_to_the_pool(tiny, caplog):
    with Engine(tiny(), num_kv_blocks=4) as engine:
        assert engine.max_model_len == 64 and "cut from 2048 to the 64 tokens" in caplog.text
        with pytest.raises(ContextLengthError, match=r"100 tokens.*max_model_len=64.*KV pool"):
            engine.generate([1] * 100, greedy(8))
        outputs = replies(
            engine, [[1] * 5, [1] * 63, [1] * 5], [greedy(8), greedy(8), greedy(None)]
        )
        assert [(len(output.token_ids), output.finish_reason) for output in outputs] == [
            (8, "length"),
            (1, "length"),
            (59, "length"),
        ]


def test_any_declared_eos_stops(folder):
    with Engine(folder) as engine:
        tokens = reply(engine, "abc", greedy(6)).token_ids
    for file, declared, length in [
        ("config.json", tokens[4], 5),
        ("generation_config.json", [258, tokens[2]], 3),
    ]:
        edit_json(folder / file, eos_token_id=declared)
        with Engine(folder) as engine:
            assert reply(engine, "abc", SamplingParams(temperature=0)).token_ids == tokens[:length]
            assert reply(engine, "abc", greedy(6)).token_ids == tokens


def test_no_params_means_the_models_generation_config(folder):
    edit_json(folder / "generation_config.json", do_sample=True, top_k=1, repetition_penalty=1.5)
    with Engine(folder) as engine:
        assert reply(engine, "abc", None) == reply(
            engine, "abc", SamplingParams(temperature=0, repetition_penalty=1.5)
        )


@pytest.mark.parametrize("kernels", ALL_KERNELS)
def test_padding_ids_are_never_drawn(tiny, kernels):
    with Engine(tiny(vocab_size=1000), cpu_kernels=kernels) as engine:
        output = reply(
            engine, "abc", SamplingParams(temperature=2, max_tokens=100, ignore_eos=True, seed=0)
        )
    assert 200 < max(output.token_ids) < 259


@pytest.mark.parametrize("kernels", ALL_KERNELS)
def test_a_request_with_nan_logits_fails_alone_and_leaves_no_trace(folder, kernels):
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][257] = torch.nan
    save_file(weights, folder / "model.safetensors")
    params = greedy(9, logprobs=1)
    with Engine(folder, cpu_kernels=kernels, dtype="bfloat16") as engine:
        expected = reply(engine, [1, 2, 3], params).token_ids
        bad, good = replies(engine, [[257] * 40, [1, 2, 3]], params)
        assert (bad.finish_reason, bad.token_ids, good.token_ids) == ("error", [], expected)
        assert "not finite" in bad.error
        # These take the blocks that the failed request filled with NaN.
        assert [output.token_ids for output in replies(engine, [[1, 2, 3]] * 4, params)] == [
            expected
        ] * 4


def raise_once(monkeypatch, owner, name, action, on_call):
    original, calls = getattr(owner, name), []

    def wrapper(*args, **kwargs):
        calls.append(None)
        result = original(*args, **kwargs)
        if len(calls) == on_call:
            action()
        return result

    monkeypatch.setattr(owner, name, wrapper)


def throw(error):
    raise error


@pytest.mark.parametrize("place", ["forward", "reserve", "token_bytes", "raised in forward"])
def test_ctrl_c_leaves_the_engine_and_other_requests_whole(engine, monkeypatch, place):
    core, expected = engine.internals.core, reply(engine, "abc", greedy(40))
    stream = engine.stream("abc", greedy(40))
    first = next(stream)
    if place == "raised in forward":
        raise_once(monkeypatch, core.runner, "forward", lambda: throw(KeyboardInterrupt), 5)
    else:
        owner = {
            "forward": core.runner,
            "reserve": core.scheduler.pool,
            "token_bytes": engine.internals.inputs.tokenizer,
        }[place]
        raise_once(monkeypatch, owner, place, lambda: os.kill(os.getpid(), signal.SIGINT), 5)
    previous = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a background job ignores SIGINT
    try:
        with pytest.raises(KeyboardInterrupt):
            engine.generate(["one", "two"], greedy(100))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert join_deltas([first, *stream]) == expected
    assert is_idle(engine)
    assert reply(engine, "abc", greedy(40)) == expected


def test_a_failed_step_ends_only_its_own_requests(tiny, monkeypatch):
    with Engine(tiny(), max_num_seqs=1) as engine:
        raise_once(
            monkeypatch,
            engine.internals.core.runner,
            "forward",
            lambda: throw(MemoryError("full")),
            3,
        )
        failed, waiting = replies(engine, ["abc", "abc"], greedy(5))
        assert (failed.finish_reason, failed.error, waiting.finish_reason) == (
            "error",
            "MemoryError: full",
            "length",
        )
        assert failed.token_ids == waiting.token_ids[:2] and is_idle(engine)


def test_close_frees_everything(tiny):
    engine = Engine(tiny(), num_threads=3)
    stream = engine.stream("abc", greedy(99))
    next(stream)
    cache, kernels = (
        weakref.ref(next(iter(engine.internals.core.runner.cache.memory.values())).memory),
        weakref.ref(engine.internals.core.runner.placement.cpu_kernels),
    )
    engine.close()
    engine.close()
    assert cache() is None and kernels() is None
    assert [delta.error for delta in stream] == ["the engine is closed"]
    with pytest.raises(RuntimeError, match="closed"):
        engine.generate("abc")


def test_a_large_pool_takes_no_memory_until_it_is_used(real_engine):
    gc.collect()
    before = psutil.Process().memory_info().rss
    with Engine(REAL_MODEL, num_kv_blocks=4000) as engine:  # 1.4 GiB
        engine.generate("Hello", greedy(8))
        assert psutil.Process().memory_info().rss - before < 1.5 * 269e6


def test_async_callers_share_steps_and_can_cancel(tiny):
    prompts = random_prompts(range(1, 9))
    with Engine(tiny()) as engine:
        expected = replies(engine, prompts, greedy(200))

    async def main():
        async with AsyncEngine(tiny()) as engine:
            results = await asyncio.gather(
                *(engine.generate(prompt, greedy(200)) for prompt in prompts)
            )
            assert [result.outputs[0] for (result,) in results] == expected
            assert count_steps(engine) < 8 * 200
            streamed = join_deltas([delta async for delta in engine.stream(HI, greedy(9))])
            assert streamed == (await engine.chat(HI, greedy(9)))[0].outputs[0]

            wait_until(lambda: is_idle(engine))
            # The engine waits in its next step, so the request cannot end before it is cancelled.
            steps, gate, forward = (
                count_steps(engine),
                threading.Event(),
                engine.internals.core.runner.forward,
            )
            engine.internals.core.runner.forward = lambda batch: gate.wait() and forward(batch)
            task = asyncio.create_task(engine.generate("abc", greedy(2000)))
            await asyncio.to_thread(wait_until, lambda: not is_idle(engine))
            task.cancel()
            await asyncio.wait([task])
            gate.set()
            wait_until(lambda: is_idle(engine))
            assert count_steps(engine) == steps + 1

    asyncio.run(main())
