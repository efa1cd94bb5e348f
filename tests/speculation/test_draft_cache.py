"""A draft model or an MTP head reads a cached block only if it has not read it before."""

import random

import pytest

from helpers import greedy, random_prompts, reply
from microengine import Engine, SamplingParams

PARAMS = greedy(8)


def count_reads(engine):
    """Returns a list that gets the number of tokens in each of the drafter's spans."""
    drafter = engine.internals.core.speculator.drafter.sources[-1]
    sample = drafter.sample
    reads = []

    def counted(plan):
        reads.extend(span.end - span.start for span in plan)
        return sample(plan)

    drafter.sample = counted
    return reads


def assert_always_right(engine):
    stats = engine.stats()
    assert stats["accepted_tokens"] == stats["draft_tokens"] > 0


@pytest.fixture
def self_drafting(tiny):
    """Makes an engine that is its own draft model, so only a wrong cache makes a wrong draft."""
    folder = tiny(max_position_embeddings=512)
    return lambda **options: Engine(folder, draft_model=folder, num_speculative_tokens=2, **options)


def test_a_draft_model_uses_the_blocks_that_it_has_read(self_drafting):
    engine = self_drafting()
    reads = count_reads(engine)
    (prompt,) = random_prompts([390])
    first = reply(engine, prompt, PARAMS)
    assert sum(reads) > 390
    reads.clear()
    assert reply(engine, prompt, PARAMS) == first
    assert engine.stats()["cached_tokens"] == 384
    assert reads[0] == 391 - 384
    assert_always_right(engine)


def test_it_reads_the_blocks_that_only_the_target_has_computed(self_drafting):
    engine = self_drafting(num_kv_blocks=8)
    reads = count_reads(engine)
    old, new = random_prompts([100, 101])
    reply(engine, old, PARAMS)
    reply(engine, new, greedy(1))  # it takes over the blocks, and is too short for drafts
    reads.clear()
    reply(engine, new, PARAMS)
    assert engine.stats()["cached_tokens"] == 96
    assert reads[0] == 102
    assert_always_right(engine)


def test_choices_read_their_shared_prompt_once(self_drafting):
    engine = self_drafting()
    reads = count_reads(engine)
    params = SamplingParams(n=4, seed=0, max_tokens=12, ignore_eos=True)
    engine.generate(random_prompts([100]), params)
    assert sum(reads) < 96 + 4 * (4 + 12)
    assert_always_right(engine)


def test_drafts_stay_right_while_blocks_are_shared_and_reused(self_drafting):
    engine = self_drafting(num_kv_blocks=16, block_size=4, max_num_batched_tokens=14)
    rng = random.Random(0)
    stems = random_prompts([24, 25, 26, 27])
    for _ in range(25):
        prompts = [[*rng.choice(stems)[: rng.randint(3, 27)], rng.randrange(3)] for _ in range(4)]
        engine.generate(prompts, [greedy(rng.choice([1, 6, 20])) for _ in prompts])
    assert engine.stats()["preemptions"] and engine.stats()["cached_tokens"]
    assert_always_right(engine)


def test_an_mtp_head_uses_the_blocks_that_it_has_read(family):
    options = {"speculation": "mtp", "num_speculative_tokens": 2, "block_size": 4}
    engine = Engine(family("deepseek_v3"), dtype="float32", **options)
    drafter = engine.internals.core.speculator.drafter.sources[-1]
    draft = drafter.draft
    drafts = []

    def recorded(wanted):
        made = draft(wanted)
        drafts.extend(map(tuple, made))
        return made

    drafter.draft = recorded
    reads = count_reads(engine)
    (prompt,) = random_prompts([42])
    reply(engine, prompt, PARAMS)
    assert reads[0] == 42
    cold = drafts.copy()
    reads.clear()
    drafts.clear()
    reply(engine, prompt, PARAMS)
    assert reads[0] == 43 - 40
    assert drafts == cold
