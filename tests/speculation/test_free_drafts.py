"""The drafts that need no model: a grammar's, a prediction's and those of earlier replies."""

import pytest

from helpers import PLAIN, count_steps, greedy, reply
from microengine import Engine, SamplingParams
from microengine.speculation import replies
from serving import GREEDY, serving

DRAFTS = {"speculation": "ngram", "num_speculative_tokens": 8, "enable_prefix_caching": False}
LETTERS = range(64, 90)
# It hardly repeats itself, so n-grams draft little of it.
VARIED = SamplingParams(temperature=9, seed=1, max_tokens=60, allowed_token_ids=LETTERS, logprobs=1)


def with_steps(engine, params, prompt="Go"):
    before = count_steps(engine)
    return reply(engine, prompt, params), count_steps(engine) - before


@pytest.fixture
def expected(tiny):
    with Engine(tiny(), **PLAIN) as engine:
        yield lambda params: reply(engine, "Go", params)


@pytest.mark.parametrize("overlaps", [False, True])
def test_forced_text_takes_few_steps(tiny, expected, overlaps):
    form = {"regex": "The quick brown fox [ab] jumps over the lazy dog"}
    params = SamplingParams(temperature=0, max_tokens=60, structured_outputs=form, logprobs=1)
    with Engine(tiny(), **DRAFTS) as engine:
        engine.internals.core.overlaps = overlaps
        output, steps = with_steps(engine, params)
    assert output == expected(params) and steps < len(output.token_ids) / 2


@pytest.mark.parametrize(
    "edit", [lambda text: text, lambda text: text[:20] + "123" + text[23:], lambda text: text[9:]]
)
def test_a_prediction_is_found_again_after_a_difference(tiny, expected, edit):
    right = expected(VARIED)
    with Engine(tiny(), **DRAFTS) as engine:
        output, steps = with_steps(engine, VARIED.replace(prediction=edit(right.text)))
    assert output == right and steps < 22


def test_a_wrong_prediction_changes_nothing(tiny, expected):
    with Engine(tiny(), **DRAFTS) as engine:
        assert reply(engine, "Go", VARIED.replace(prediction="é\0" * 99)) == expected(VARIED)


def test_earlier_replies_draft_only_under_the_same_salt(tiny, expected):
    with Engine(tiny(), **DRAFTS) as engine:
        _, first = with_steps(engine, VARIED)
        output, again = with_steps(engine, VARIED)
        _, salted = with_steps(engine, VARIED.replace(cache_salt="other"))
    assert output == expected(VARIED) and again < 12 and first == salted > 50


def test_the_table_of_replies_forgets_the_oldest(tiny, monkeypatch):
    monkeypatch.setattr(replies, "MOST_TOKENS", 200)
    with Engine(tiny(), **DRAFTS) as engine:
        for seed in range(1, 5):
            reply(engine, "Go", VARIED.replace(seed=seed))
        assert with_steps(engine, VARIED)[1] > 40


@pytest.mark.parametrize("speculation", ["off", "ngram"])
def test_predicted_outputs_have_their_usage(tiny, speculation):
    keys = {"messages": [{"role": "user", "content": "Hi"}], **GREEDY}
    keys["extra_body"] = {"guided_regex": "The quick brown fox"}
    prediction = {"type": "content", "content": [{"type": "text", "text": "The quick 12345 fox"}]}
    with serving(tiny(), {"speculation": speculation}) as server:
        usage = server.client.chat.completions.create(prediction=prediction, **keys).usage
    details = usage.completion_tokens_details
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (14, 5)


def test_named_tokens_join_the_logprobs(engine):
    (named,) = reply(engine, "Go", greedy(1, logprob_token_ids=[7, 3])).logprobs
    (both,) = reply(engine, "Go", greedy(1, logprob_token_ids=[7, 3], logprobs=2)).logprobs
    assert list(named.top_logprobs) == [7, 3] == list(both.top_logprobs)[2:]
    for token, logprob in named.top_logprobs.items():
        (forced,) = reply(engine, "Go", greedy(1, allowed_token_ids=[token], logprobs=0)).logprobs
        assert forced.logprob == logprob
