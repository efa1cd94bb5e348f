"""DRY against a plain definition, and `no_repeat_ngram_size` against transformers."""

import random

import numpy
import pytest
import torch
from transformers import AutoModelForCausalLM

from chatting import tokenizer_of
from helpers import ALL_KERNELS, PLAIN, REAL_MODEL, greedy, random_prompts, replies, reply
from microengine import Engine, InvalidInputError, SamplingParams
from microengine.reply_rules.rules import RuleMaker


def dry_by_definition(tokens, params, is_breaker):
    """For each token, the longest repeat of the text's ending that it would extend."""
    if params.dry_penalty_last_n >= 0:
        tokens = tokens[max(0, len(tokens) - params.dry_penalty_last_n) :]
    longest = {}
    for end in range(1, len(tokens)):
        length = 0
        while length < end and tokens[end - 1 - length] == tokens[-1 - length]:
            if is_breaker(tokens[-1 - length]):
                break
            length += 1
        if length >= params.dry_allowed_length and not is_breaker(tokens[end]):
            longest[tokens[end]] = max(length, longest.get(tokens[end], 0))
    return {
        token: params.dry_multiplier * params.dry_base ** (length - params.dry_allowed_length)
        for token, length in longest.items()
    }


def subtracted(rules):
    pairs = rules.subtractions()
    return dict(zip(pairs[:, 0].tolist(), pairs[:, 1].view(numpy.float32).tolist(), strict=True))


def test_dry_equals_its_definition_in_prompt_and_reply():
    tokenizer = tokenizer_of(REAL_MODEL)
    maker = RuleMaker(tokenizer, tokenizer.num_tokens)
    words = [tokenizer.encode(word)[0] for word in (" a", " b", " c", "):", "\n")]
    rng = random.Random(0)
    num_penalised = 0
    for _ in range(300):
        tokens = rng.choices(words, [9, 9, 3, 1, 1], k=rng.randint(1, 60))
        params = SamplingParams(
            dry_multiplier=0.8,
            dry_base=rng.choice([1, 1.75, 3]),
            dry_allowed_length=rng.randint(1, 3),
            dry_penalty_last_n=rng.choice([-1, -1, 0, 7, 30]),
        )
        cut = rng.randint(1, len(tokens))
        rules = maker.rules(params, tokens[:cut], None).after(tokens[cut:])
        expected = dry_by_definition(tokens, params, words[3:].__contains__)
        assert subtracted(rules) == pytest.approx(expected, rel=1e-6)
        num_penalised += len(expected)
    assert num_penalised > 100


def test_a_text_of_one_token_gets_a_finite_penalty():
    params = SamplingParams(dry_multiplier=1, dry_sequence_breakers=[])
    (penalty,) = subtracted(RuleMaker(None, 9).rules(params, [5] * 8000, None)).values()
    assert 1e37 < penalty < numpy.inf


@pytest.mark.parametrize("kernels", ALL_KERNELS)
def test_the_sampler_takes_dry_off_the_logits(tiny, kernels):
    params = greedy(30, allowed_token_ids=range(4), logprobs=4)
    with_dry = params.replace(dry_multiplier=2, dry_sequence_breakers=[])
    with Engine(tiny(), cpu_kernels=kernels, **PLAIN) as engine:
        tokens = [1, 2, *reply(engine, [1, 2], with_dry).token_ids]
        assert tokens[2:] != reply(engine, [1, 2], params).token_ids
        asked = greedy(1, logprob_token_ids=range(4))
        scored = replies(engine, [tokens[:end] for end in range(2, len(tokens))], asked)
    for end, output in enumerate(scored, 2):
        penalties = dry_by_definition(tokens[:end], with_dry, lambda _: False)
        logprobs = output.logprobs[0].top_logprobs
        assert tokens[end] == max(range(4), key=lambda id: logprobs[id] - penalties.get(id, 0))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_no_repeat_ngram_size_gives_transformers_ids(tiny, size):
    (prompt,) = random_prompts([30], 5)
    model = AutoModelForCausalLM.from_pretrained(tiny())
    options = {"max_new_tokens": 80, "eos_token_id": None, "do_sample": False}
    plain = model.generate(torch.tensor([prompt]), **options)
    theirs = model.generate(torch.tensor([prompt]), no_repeat_ngram_size=size, **options)
    with Engine(tiny(), dtype="float32") as engine:
        ours = reply(engine, prompt, greedy(80, no_repeat_ngram_size=size))
    assert prompt + ours.token_ids == theirs[0].tolist() != plain[0].tolist()


def test_a_reply_with_no_token_left_fails_with_the_cause(engine):
    output = reply(engine, [1], greedy(9, no_repeat_ngram_size=1, allowed_token_ids=[1, 2, 3]))
    assert sorted(output.token_ids) == [2, 3] and "no_repeat_ngram_size" in output.error


@pytest.mark.parametrize(
    "given",
    [
        {"dry_base": 0.5},
        {"dry_penalty_last_n": -2},
        {"dry_sequence_breakers": ["a"] * 33},
        {"logprob_token_ids": range(257)},
        {"prediction": "a" * 300_000},
        {"repetition_detection": {"max_pattern_size": 3}},
        {"thinking_token_budget": -2},
    ],
)
def test_a_value_past_its_limit_is_refused_by_name(given):
    with pytest.raises(InvalidInputError, match=next(iter(given))):
        SamplingParams(**given)
