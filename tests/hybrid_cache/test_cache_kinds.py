"""What windows, latents and recurrent state take in the cache, and what the prefix cache keeps."""

import logging

import pytest
import torch

from helpers import PLAIN, greedy, is_idle, random_prompts, replies, reply, submit
from microengine import Engine, EngineConfig
from microengine.core.worker.kv_cache import bytes_per_token
from microengine.models.cache import PagedKV
from microengine.startup import memory
from microengine.startup.pools import Pools


def cached_tokens(engine, prompt, params):
    """Returns the reply, and how many of the prompt's tokens were not computed."""
    before = engine.stats()["cached_tokens"]
    output = reply(engine, prompt, params)
    return output, engine.stats()["cached_tokens"] - before


def test_deepseeks_cache_takes_the_latents_size(family):
    engine = Engine(family("deepseek_v3", torch.bfloat16), num_kv_blocks=9)
    worker = engine.internals.core.runner
    layers, latent, rope, half = 2, 16, 8, 2
    assert bytes_per_token([worker.model]) == layers * (latent + rope) * half
    allocated = sum(tensor.nbytes for tensor in worker.cache.memory.values())
    assert allocated == (9 + 1) * 16 * layers * (latent + rope) * half  # with the spare block


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_windowed_layer_holds_one_window_at_ten_times_its_length(tiny, overlaps):
    model = tiny("qwen3", use_sliding_window=True, sliding_window=64, max_window_layers=1)
    engine = Engine(model, speculation="off", max_num_batched_tokens=32)
    core = engine.internals.core
    core.overlaps = overlaps
    pool = core.scheduler.pool
    (request,) = submit(engine, random_prompts([500])[0], greedy(141))
    held = []
    while len(request.token_ids) < 640:
        core.step()
        held.append(pool.window_blocks.size - pool.window_blocks.num_free)
    assert len(request.blocks) == 640 // 16
    assert held[-1] <= 64 // 16 + 1  # the window need not start at a block boundary
    assert max(held) <= (64 + 32 * overlaps) // 16 + 1
    core.abort([request])
    assert pool.window_blocks.num_free == pool.window_blocks.size


def test_a_window_lets_the_same_memory_hold_a_longer_context():
    def longest(window):
        specs = [PagedKV(None, 1, 256, torch.float16, window) for _ in range(5)]
        model = type("Model", (), {"cache_specs": [*specs, PagedKV(None, 1, 256, torch.float16)]})
        pools = Pools(EngineConfig(), [model], context=131072, budget=512, num_sharing=1)
        sizes = pools.within(256 << 20)
        assert 255 << 20 < pools.bytes_of(sizes) <= 256 << 20
        return pools.longest_sequence(sizes)

    assert longest(None) < 44_000 and longest(1024) >= 131072


def test_a_windowed_models_prefix_resumes_only_where_its_window_was_kept(family):
    (prompt,) = random_prompts([200])
    params = greedy(5, logprobs=1)
    plain = Engine(family("gemma3"), **PLAIN)
    engine = Engine(family("gemma3"), max_num_seqs=1, max_num_batched_tokens=16)
    reply(engine, prompt, params)
    assert cached_tokens(engine, prompt, params) == (reply(plain, prompt, params), 192)
    # The windowed layers' small pool has long since reused the blocks of the start.
    assert cached_tokens(engine, prompt[:40], params) == (reply(plain, prompt[:40], params), 0)


@pytest.mark.parametrize("options", [{"speculation": "off"}, {"num_speculative_tokens": 4}])
def test_a_hybrids_next_turn_does_not_compute_its_history_again(family, options):
    params = greedy(40, logprobs=1, allowed_token_ids=[1, 2])
    plain = Engine(family("qwen3_next"), **PLAIN)
    engine = Engine(family("qwen3_next"), **options)
    (history,) = random_prompts([75])
    computed = 0
    for turn in range(3):
        output, num_cached = cached_tokens(engine, history, params)
        assert output == reply(plain, history, params)
        assert num_cached == computed // 16 * 16
        computed = len(history) + len(output.token_ids) - 1
        last_prompt = history
        history = [*history, *output.token_ids, *random_prompts([21], seed=turn)[0]]

    # A template may drop the reply's reasoning, and with it the end of the prompt.
    edited = [*last_prompt[:-4], *[9] * 30]
    output, num_cached = cached_tokens(engine, edited, params)
    assert output == reply(plain, edited, params)
    assert num_cached == (len(last_prompt) - 8) // 16 * 16 and is_idle(engine)


def test_hybrid_requests_that_share_a_system_prompt_compute_it_twice(family):
    (system,) = random_prompts([96])
    prompts = [system + own for own in random_prompts([40] * 6, seed=1)]
    engine = Engine(family("qwen3_next"))
    plain = Engine(family("qwen3_next"), **PLAIN)
    assert replies(engine, prompts, greedy(2)) == replies(plain, prompts, greedy(2))
    assert engine.stats()["cached_tokens"] == 4 * 96


@pytest.mark.parametrize("count", [0, 1])
def test_snapshots_stay_within_their_pool(family, monkeypatch, caplog, count):
    monkeypatch.setattr(memory, "count_snapshots", lambda *arguments: count)
    prompts = random_prompts([50, 70, 90]) * 2
    params = greedy(20, logprobs=1)
    with caplog.at_level(logging.WARNING):
        engine = Engine(family("qwen3_next"), max_num_seqs=2)
    expected = replies(Engine(family("qwen3_next"), **PLAIN), prompts, params)
    assert replies(engine, prompts, params) == expected
    assert engine.internals.core.runner.cache.spare_state_slot == 2 + count
    assert ("prefix caching is off" in caplog.text) == (count == 0)
