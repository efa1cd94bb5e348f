"""Speculation, the prefix cache and pacing never change a reply from that of a plain engine."""

import json
import random
from types import SimpleNamespace

import pytest
import torch

from helpers import (
    PLAIN,
    REAL_MODEL,
    greedy,
    is_idle,
    random_prompts,
    replies,
    reply,
    submit,
    use_clock,
)
from microengine import Engine, InvalidInputError, ModelLoadError, SamplingParams
from microengine.core.scheduler.cost import Shape
from microengine.core.scheduler.plan import Span
from microengine.core.scheduler.sequence import Sequence
from microengine.speculation.ngram import NgramDrafter

SEEDED = SamplingParams(max_tokens=24, seed=1, temperature=0.7, logprobs=2)
REPETITIVE = (
    "one two three, one two three, one two three, one two three, one two three, one two three, one"
)
EVERY_OPTION = [
    greedy(24, logprobs=2, prompt_logprobs=1),
    SEEDED.replace(frequency_penalty=-2, min_p=0.1),
    SEEDED.replace(frequency_penalty=2, top_p=0.9, repetition_penalty=1.1, presence_penalty=0.2),
    SEEDED.replace(top_k=4, bad_words=["three, one"], logit_bias={2: 6}, min_tokens=7),
    SEEDED.replace(structured_outputs={"regex": "( two three, one){2} two [a-z]{1,9}"}),
    SEEDED.replace(logits_processors=[lambda ids, logits: logits.roll(len(ids) % 7 == 6)]),
    SEEDED.replace(temperature=0, stop="three, one two three"),
]


@pytest.mark.slow
def test_on_the_real_model():
    prompts = [REPETITIVE] * len(EVERY_OPTION)
    with Engine(REAL_MODEL, **PLAIN) as engine:
        expected = replies(engine, prompts, EVERY_OPTION)
    for options in (
        {"speculation": "off", "max_step_ms": 1, "max_num_seqs": 3},
        {},
        {"num_speculative_tokens": 5},
        {"draft_model": REAL_MODEL, "num_speculative_tokens": 3},
    ):
        with Engine(REAL_MODEL, **options) as engine:
            assert replies(engine, prompts, EVERY_OPTION) == expected, options
            cold = engine.stats()["cached_tokens"]
            assert replies(engine, prompts[:2], EVERY_OPTION[:2]) == expected[:2], options
            stats = engine.stats()
        assert stats["cached_tokens"] > cold > 0
        if "draft_model" in options:  # the same model with the same noise
            assert stats["accepted_tokens"] > 0.9 * stats["draft_tokens"] > 0
        elif "num_speculative_tokens" in options:
            assert 0 < stats["accepted_tokens"] < stats["draft_tokens"]


@pytest.fixture(scope="module")
def drafts(tiny):
    """Draft models: one that often agrees, one with a shorter context, one with more logits."""
    return SimpleNamespace(
        near=tiny(rms_norm_eps=0.2),
        short=tiny(max_position_embeddings=40),
        padded=tiny(vocab_size=320),
    )


@pytest.mark.parametrize("drafter", ["ngram", "near", "short", "padded"])
@pytest.mark.parametrize("count", [None, 1, 6])
def test_under_small_budgets_and_preemption(tiny, drafts, drafter, count):
    rng = random.Random(0)
    prompts = [rng.choices(range(4), k=length) for length in (30, 1, 16, 33, 17, 32)]
    base = SEEDED.replace(max_tokens=30, allowed_token_ids=range(5))
    params = [
        base.replace(seed=seed, frequency_penalty=seed % 3 * 0.1) for seed in range(len(prompts))
    ]
    with Engine(tiny(), **PLAIN) as engine:
        expected = replies(engine, prompts, params)
    options = {} if drafter == "ngram" else {"draft_model": getattr(drafts, drafter)}
    for budget, blocks in ((512, None), (9, 26)):
        limits = {"max_num_batched_tokens": budget, "num_kv_blocks": blocks, "block_size": 4}
        with Engine(tiny(), num_speculative_tokens=count, **options, **limits) as engine:
            assert replies(engine, prompts, params) == expected
            stats = engine.stats()
            assert is_idle(engine) and bool(stats["preemptions"]) == bool(blocks)
        if count:
            assert stats["accepted_tokens"] > 0
            assert not blocks or all(stats["steps"].values())  # all five attention states


def test_a_draft_model_that_equals_the_target_is_always_right(tiny):
    """So its own cache survives preemption and reading in chunks."""
    params = [greedy(40, repetition_penalty=1.2), SEEDED.replace(ignore_eos=True)] * 2
    limits = {"max_num_batched_tokens": 12, "num_kv_blocks": 28, "block_size": 4}
    with Engine(tiny(), draft_model=tiny(), num_speculative_tokens=3, **limits) as engine:
        engine.generate(random_prompts([30, 9, 21, 14]), params)
        stats = engine.stats()
    assert stats["accepted_tokens"] == stats["draft_tokens"] > 30 and stats["preemptions"]


def test_a_stop_inside_accepted_drafts_ends_the_reply_there():
    with Engine(REAL_MODEL, num_speculative_tokens=8) as engine:
        output = reply(engine, " one" * 6, greedy(4, logit_bias={582: 100}, stop=" one one one"))
        assert (output.finish_reason, output.token_ids, engine.stats()["accepted_tokens"]) == (
            "stop",
            [582] * 3,
            1,
        )


def test_drafts_stop_at_the_end_of_the_context(tiny):
    with Engine(tiny(max_position_embeddings=40), num_speculative_tokens=8) as engine:
        assert reply(engine, [5] * 33, greedy(99, allowed_token_ids=[5])).token_ids == [5] * 7
        assert engine.stats()["draft_tokens"] == 5


@pytest.mark.parametrize(
    ("seconds", "choices", "speedup"),
    [
        (lambda tokens: 5 + 0.05 * tokens, 1, 5),
        (lambda tokens: 5 + 0.05 * tokens, 2, 1.4),
        (lambda tokens: 5 * tokens, 2, 0.97),
        (lambda tokens: 5 + 2 * tokens, 200, 0.97),
    ],
)
def test_draft_length_follows_acceptance_and_a_simulated_clock(
    tiny, monkeypatch, seconds, choices, speedup
):
    now = [0.0]
    use_clock(monkeypatch, lambda: now[0])
    engine = Engine(tiny())
    core = engine.internals.core
    forward = core.runner.forward

    def timed(batch):
        now[0] += seconds(len(batch.token_ids)) / 1000
        return forward(batch)

    core.runner.forward = timed
    for length in (3, 6, 12, 24):  # so that the cost model has seen steps of each size
        submit(engine, range(length, 2 * length), greedy(1))
        core.step()
    params = SamplingParams(max_tokens=200, seed=0, temperature=9, allowed_token_ids=range(choices))
    submit(engine, [5], params)
    started = now[0]
    while core.step():
        pass
    assert 200 * seconds(1) / 1000 / (now[0] - started) >= speedup
    assert core.scheduler.cost.seconds(Shape(1, 1, 99, 99)) == pytest.approx(
        seconds(1) / 1000, rel=0.2
    )


def test_ngram_drafts_what_followed_the_longest_match():
    drafter, sequence = (
        NgramDrafter(None),
        Sequence([1, 2, 3, 4, 5, 6, 7, 9, 3, 4, 8, 0, 1, 2, 3], 99),
    )

    def draft(*more):
        sequence.token_ids += more
        span = Span(sequence, sequence.length - 1, sequence.length, sequence.length)
        count = len(list(drafter.chances(span, 3)))
        return drafter.draft([(span, count)])[0]

    assert [draft(), draft(4), draft(5, 6), draft(20), draft(8), draft(21, 21)] == [
        [4, 5, 6],
        [5, 6, 7],
        [7, 9, 3],
        [],
        [0, 1, 2],
        [21] * 3,
    ]


@pytest.mark.parametrize("length", [32, 33])
def test_a_repeated_prompt(engine, length):
    prompt = random_prompts([length])[0]
    for params, cached in (
        (greedy(1, logprobs=1), (length - 1) // 16 * 16),
        (greedy(1, prompt_logprobs=0), 0),
    ):
        first = engine.generate(prompt, params)
        before = engine.stats()["cached_tokens"]
        assert (
            engine.generate(prompt, params) == first
            and engine.stats()["cached_tokens"] - before == cached
        )
    assert len(first[0].prompt_logprobs) == length
    before = engine.stats()["cached_tokens"]
    engine.generate(prompt, greedy(1, cache_salt="mine"))
    assert engine.stats()["cached_tokens"] == before


def test_n_choices_differ_and_share_their_prompt(engine):
    prompt, params = (
        random_prompts([50])[0],
        SamplingParams(n=4, seed=0, max_tokens=9, ignore_eos=True),
    )
    (result,) = engine.generate(prompt, params)
    assert engine.stats()["cached_tokens"] == 3 * 48
    assert [output.index for output in result.outputs] == [0, 1, 2, 3]
    assert len({tuple(output.token_ids) for output in result.outputs}) == 4
    assert result.outputs[0] == reply(engine, prompt, params.replace(n=1))
    deltas = list(engine.stream(prompt, params))
    for output in result.outputs:
        assert [
            token for delta in deltas if delta.index == output.index for token in delta.token_ids
        ] == output.token_ids


def test_auto_drafts_only_where_the_output_is_exact(tiny):
    for kernels, drafting in (("auto", True), ("reference", False)):
        assert bool(Engine(tiny(), cpu_kernels=kernels).internals.core.speculator) == drafting


def test_bad_speculation_options(tiny):
    with pytest.raises(ModelLoadError, match="another tokenizer"):
        Engine(tiny(), draft_model=REAL_MODEL)
    for options, message in (
        ({"speculation": "draft"}, "needs a draft_model"),
        ({"speculation": "ngram", "draft_model": "x"}, "draft_model has no effect"),
        (
            {"speculation": "off", "num_speculative_tokens": 2},
            "num_speculative_tokens has no effect",
        ),
        ({"trace": tiny()}, "cannot write the trace"),
    ):
        with pytest.raises(InvalidInputError, match=message):
            Engine(tiny(), **options)


def test_the_trace(tiny, tmp_path):
    path, limits = tmp_path / "trace.json", {"max_num_batched_tokens": 8, "num_kv_blocks": 8}
    with Engine(tiny(dtype=torch.bfloat16), trace=path, **limits) as engine:
        engine.generate(random_prompts([20] * 3), greedy(60))
        assert json.loads(path.read_text() + "]")  # it is readable while the engine runs
        counts = {state: count for state, count in engine.stats()["steps"].items() if count}
    events = json.loads(path.read_text())
    names = [event["name"] for event in events if event["ph"] == "X"]
    assert {state: names.count(state) for state in counts} == counts
    assert {names.count(phase) for phase in ("plan", "model", "sample", "commit")} == {
        sum(counts.values())
    }
    lives = [[event for event in events if event.get("id") == index] for index in range(3)]
    for life in lives:
        assert [event["ts"] for event in life] == sorted(event["ts"] for event in life)
        assert [event["ph"] for event in life] == ["b", *"be" * (len(life) // 2 - 1), "e"]
        assert life[-1]["args"]["output_tokens"] == 60
    assert [event["name"] for event in lives[0][1:-1:2]] == ["waiting", "prefill", "decode"]
    assert "preempted" in {event["name"] for event in lives[2]}


def test_a_grammar_that_cannot_be_rolled_back_replies_as_without_drafts(tiny):
    grammar = 'start: body "."\nbody[max_tokens=12]: /[a-z ,]+/'
    params = SamplingParams(temperature=0, structured_outputs={"grammar": grammar})
    prompt = "".join(f"{letter} a, " for letter in "abcdefghijklmnopqrstuvwxyz")
    with Engine(tiny(), num_speculative_tokens=3) as engine:
        drafted = engine.generate(prompt, params)[0].outputs[0]
        assert engine.stats()["draft_tokens"]
    plain = Engine(tiny(), speculation="off").generate(prompt, params)[0].outputs[0]
    assert drafted == plain and plain.finish_reason == "stop"
