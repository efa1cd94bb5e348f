"""Runs the same requests under many schedules."""

from helpers import PLAIN, greedy, is_idle, replies, reply
from microengine import Engine, SamplingParams


def alone(engine, prompts, params):
    return [reply(engine, prompt, own) for prompt, own in zip(prompts, params, strict=True)]


def mixed_params(count, max_tokens):
    """Greedy and seeded requests in turn."""
    seeded = SamplingParams(max_tokens=max_tokens, ignore_eos=True, logprobs=2, temperature=0.8)
    kinds = [
        greedy(max_tokens, logprobs=2),
        seeded.replace(dry_multiplier=0.8, logprob_token_ids=[1, 9]),
        seeded.replace(top_p=0.9, repetition_penalty=1.2),
        seeded.replace(top_k=20, frequency_penalty=0.5, presence_penalty=0.3),
    ]
    return [kinds[index % len(kinds)].replace(seed=index) for index in range(count)]


def assert_equal_under_every_schedule(model, prompts, params, tight_pool, threads, **fixed):
    with Engine(model, **PLAIN, **fixed) as engine:
        expected = alone(engine, prompts, params)
    for index, budget in enumerate((1, 7, 64, 512)):
        for tight, blocks in enumerate((None, tight_pool)):
            for count in threads(index + tight):
                options = {
                    "max_num_batched_tokens": budget,
                    "num_kv_blocks": blocks,
                    "num_threads": count,
                }
                with Engine(model, **options, **fixed) as engine:
                    assert replies(engine, prompts, params) == expected, options
                    # With a budget of 1 only one request ever runs.
                    assert (engine.stats()["preemptions"] > 0) == (tight and budget > 1), options
                    assert is_idle(engine)
