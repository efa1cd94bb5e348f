"""Thinking budgets and `repetition_detection`, on a model that is told what it wants to say."""

import pytest

from chatting import say, with_tokens
from helpers import PLAIN, greedy, replies, reply
from microengine import Engine, SamplingParams
from serving import GREEDY, HI, serving

TAGS = ["<think>", "</think>"]
LOOPS = {"max_pattern_size": 3, "min_count": 4}


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker")
    return with_tokens(tiny(vocab_size=320), folder, "qwen3", TAGS)


def endless_thinker(engine, **params):
    """It opens a thought and says `ab` for ever. After a thought it answers `ok`."""
    tokenizer = engine.internals.inputs.tokenizer
    opening, closing = (tokenizer.encode(tag)[0] for tag in TAGS)
    answer = [*tokenizer.encode("ok"), tokenizer.eos_token_id]

    def push(prompt, output, logits):
        wanted = tokenizer.encode("ab")[len(output) % 2] if output else opening
        if closing in output:
            wanted = answer[min(2, len(output) - list(output).index(closing) - 1)]
        logits[wanted] += 1e4

    return SamplingParams(temperature=0, max_tokens=99, logits_processors=[push], **params)


@pytest.mark.parametrize("budget", [0, 1, 5, 30])
def test_at_the_budget_the_thought_is_closed_and_the_reply_goes_on(model, budget):
    with Engine(model) as engine:
        (result,) = engine.chat(HI, endless_thinker(engine, thinking_token_budget=budget))
    (output,) = result.outputs
    assert (output.text, output.finish_reason) == ("ok", "stop")
    assert output.reasoning == ("ba" * 30)[: max(0, budget - 2)]  # less its tag and its newline


def test_a_grammar_holds_after_a_closed_thought(model):
    with Engine(model) as engine:
        form = {"choice": ["yes", "no"]}
        params = endless_thinker(engine, thinking_token_budget=8, structured_outputs=form)
        (output,) = engine.chat(HI, params)[0].outputs
    assert output.reasoning == "bababa" and output.text in ("yes", "no")


def test_a_loop_in_a_thought_closes_the_thought(model):
    with Engine(model) as engine:
        (output,) = engine.chat(HI, endless_thinker(engine, repetition_detection=LOOPS))[0].outputs
    assert (output.reasoning, output.text, output.finish_reason) == ("ba" * 4, "ok", "stop")


def test_a_loop_ends_a_reply_where_its_definition_says(engine):
    params = greedy(60, allowed_token_ids=range(2)).replace(temperature=9)
    for seed in range(8):
        whole = reply(engine, [5], params.replace(seed=seed)).token_ids
        cut = reply(engine, [5], params.replace(seed=seed, repetition_detection=LOOPS))
        end = min(
            end
            for end in range(60)
            for size in (1, 2, 3)
            if end >= 4 * size and whole[end - 4 * size : end] == whole[end - size : end] * 4
        )
        assert (cut.token_ids, cut.finish_reason) == (whole[:end], "repetition")


@pytest.mark.parametrize("sampler", [{}, {"cpu_kernels": "reference"}])
def test_budgets_give_the_same_replies_with_drafts_and_small_steps(model, sampler):
    prompts = [f"{'ab' * count}<think>" for count in range(1, 7)]
    drafts = {"speculation": "ngram", "num_speculative_tokens": 3, "max_num_batched_tokens": 13}
    results = []
    for schedule in (PLAIN, drafts):
        with Engine(model, dtype="float32", **schedule, **sampler) as engine:
            bias = {64: 9, 65: 9}
            params = [greedy(24, logit_bias=bias, thinking_token_budget=3 * n) for n in range(6)]
            results.append([each.text for each in replies(engine, prompts, params)])
    assert results[0] == results[1]
    assert [text.index("</think>") for text in results[0]] == [1, 3, 6, 9, 12, 15]


def test_the_apis_read_a_budget(model):
    with serving(model) as server:
        bias = {server.internals.inputs.tokenizer.encode(TAGS[0])[0]: 100}
        extra = {"thinking_token_budget": 5, "no_repeat_ngram_size": 1}  # so it has one thought
        keys = {"logit_bias": bias, "max_tokens": 12, "extra_body": extra}
        usage = server.client.chat.completions.create(messages=HI, **GREEDY, **keys).usage
        assert usage.completion_tokens_details.reasoning_tokens == 5
        body = {"model": "tiny", "messages": [say("user", "Hi")], "max_tokens": 9}
        thinking = {"type": "enabled", "budget_tokens": -1}
        refused = server.http.post("/v1/messages", json=body | {"thinking": thinking})
        assert refused.status_code == 400 and "budget_tokens" in refused.text
        refused = server.http.post(
            "/v1/responses", json={"input": "a", "thinking_token_budget": -2}
        )
        assert refused.status_code == 400 and "thinking_token_budget" in refused.text
