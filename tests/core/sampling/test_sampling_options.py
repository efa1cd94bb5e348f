"""The sampling options, through an engine."""

import json
import re

import jsonschema
import pytest
import torch
from transformers import AutoModelForCausalLM

from helpers import greedy, is_idle, random_prompts, replies, reply
from microengine import Engine, InvalidInputError, SamplingParams, StructuredOutputsParams
from microengine.core.scheduler.plan import MAX_EXTRA_ROWS

ONE = 582  # " one" in the real model's vocabulary


def loop(engine, **settings):
    return reply(
        engine, " one" * 6, SamplingParams(temperature=0, logit_bias={ONE: 100}, **settings)
    )


def test_stops_count_only_after_min_tokens(real_engine):
    assert loop(real_engine, stop=" one", min_tokens=5).text == " one" * 5
    assert loop(real_engine, stop=" one one", min_tokens=5).text == " one" * 4
    output = loop(real_engine, stop_token_ids=[ONE], min_tokens=3)
    assert output.token_ids.index(ONE) == 3 == len(output.token_ids) - 1
    eager = SamplingParams(temperature=0, logit_bias={2: 100}, min_tokens=4)
    assert len(reply(real_engine, "Hello", eager).token_ids) == 5


def test_what_stopped_the_reply_and_special_tokens_can_stay_in_it(real_engine):
    assert loop(real_engine, stop="e o", include_stop_str_in_output=True).text == " one o"
    assert loop(real_engine, stop_token_ids=[ONE], include_stop_str_in_output=True).text == " one"
    assert reply(real_engine, "Hi", greedy(2, logit_bias={1: 100})).text == ""
    assert (
        reply(real_engine, "Hi", greedy(2, logit_bias={1: 100}, skip_special_tokens=False)).text
        == "<|im_start|>" * 2
    )


@pytest.mark.parametrize(
    ("prompt", "word"), [("The capital of France is", "Paris"), ("1, 2, 3, 4,", "6, 7")]
)
def test_bad_words(real_engine, prompt, word):
    assert word in reply(real_engine, prompt, greedy(12)).text
    assert word not in reply(real_engine, prompt, greedy(12, bad_words=[word])).text


def test_a_bad_words_first_tokens_stay_free(engine):
    a, b = engine.internals.inputs.encode("ab").token_ids[-2:]
    assert (
        reply(engine, "x", greedy(4, logit_bias={a: 100, b: 50}, bad_words=["aaa"])).text == "aaba"
    )


def test_settings_follow_the_sequence_and_not_its_row(tiny):
    prompts = random_prompts([5, 9, 7, 6])
    params = [
        greedy(2, logit_bias={7: 100}),
        SamplingParams(
            max_tokens=20,
            seed=1,
            logit_bias={9: 4},
            frequency_penalty=1,
            allowed_token_ids=range(5, 40),
        ),
        greedy(20, repetition_penalty=1.5, presence_penalty=-1, bad_words=["a", "bc"], logprobs=1),
        greedy(20),
    ]
    with Engine(tiny(), max_num_seqs=3) as engine:
        together = replies(engine, prompts, params)
        assert together == [
            reply(engine, *request) for request in zip(prompts, params, strict=True)
        ]
        assert together[0].token_ids == [7, 7] and set(together[1].token_ids) <= set(range(5, 40))
        assert not engine.internals.core.runner.sampler.packer.penalties.runs


@pytest.mark.parametrize(
    "options", [{}, {"max_num_batched_tokens": 7, "block_size": 4, "num_kv_blocks": 13}]
)
def test_prompt_logprobs_are_transformers(tiny, options):
    prompts = random_prompts([20, 1, 24, 9])
    params = [greedy(20, prompt_logprobs=count, logprobs=1) for count in (3, 3, 0, None)]
    with Engine(tiny(), dtype="float32", **options) as engine:
        results = engine.generate(prompts, params)
        assert bool(engine.stats()["preemptions"]) == bool(options)
        first, *later = engine.stream(prompts[0], params[0])
    assert first.prompt_logprobs == results[0].prompt_logprobs and later[0].prompt_logprobs is None
    assert results[3].prompt_logprobs is None
    model = AutoModelForCausalLM.from_pretrained(tiny(), dtype=torch.float32)
    for prompt, each, result in zip(prompts[:3], params, results, strict=False):
        expected = model(torch.tensor([prompt])).logits[0].log_softmax(-1)
        nothing, *entries = result.prompt_logprobs
        assert nothing is None and [entry.token_id for entry in entries] == prompt[1:]
        for entry, row in zip(entries, expected, strict=False):
            assert entry.logprob == pytest.approx(row[entry.token_id].item(), abs=1e-3)
            assert list(entry.top_logprobs) == row.topk(each.prompt_logprobs).indices.tolist()


def test_prompt_logprobs_never_hold_a_long_prompts_logits(real_engine, monkeypatch):
    runner, heights = real_engine.internals.core.runner, []
    forward = runner.forward
    monkeypatch.setattr(
        runner, "forward", lambda batch: heights.append(len(batch.output_rows)) or forward(batch)
    )
    (result,) = real_engine.generate(random_prompts([400]), greedy(1, prompt_logprobs=0))
    assert len(result.prompt_logprobs) == 400 == sum(heights) and max(heights) == MAX_EXTRA_ROWS


def test_hooks(engine):
    def count_up(prompt, output, logits):
        assert logits.dtype == torch.float32
        return (
            torch.nn.functional.one_hot(torch.tensor(prompt[-1] + len(output) + 1), len(logits))
            * 9.0
        )

    def ban_twelve(output, logits):
        logits[12] = -torch.inf

    output = reply(engine, [10], greedy(3, logits_processors=[count_up, ban_twelve], logprobs=1))
    assert output.token_ids == [11, 0, 13]
    assert (
        output.logprobs[0].top_logprobs
        == reply(engine, [10], greedy(1, logprobs=1)).logprobs[0].top_logprobs
    )


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda ids, x: x * (1 / (2 - len(ids))), "ZeroDivisionError"),
        (lambda ids, x: 3, "a tensor"),
    ],
)
def test_a_hook_that_fails_ends_only_its_own_request(engine, hook, message):
    failed, other = replies(engine, ["a", "b"], [greedy(5, logits_processors=[hook]), greedy(5)])
    assert failed.finish_reason == "error" and message in failed.error
    assert other == reply(engine, "b", greedy(5)) and is_idle(engine)


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


SCHEMAS = [
    record(
        name={"type": "string", "maxLength": 8},
        age={"type": "integer", "minimum": 0, "maximum": 120},
    ),
    {"type": "array", "items": {"enum": ["red", "grün", 3, None]}, "minItems": 2, "maxItems": 4},
    record(id={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, ok={"type": "boolean"}),
    {
        "anyOf": [
            record(day={"type": "string", "format": "date"}),
            record(why={"const": 'say "no"'}),
        ]
    },
    {"$defs": {"point": record(x={"type": "integer", "minimum": -9, "maximum": 9})}}
    | record(
        start={"$ref": "#/$defs/point"},
        end={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/point"}]},
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize("schema", SCHEMAS)
def test_a_hundred_replies_fit_their_schema(real_engine, schema):
    params = [
        SamplingParams(seed=seed, max_tokens=200, structured_outputs={"json": schema})
        for seed in range(100)
    ]
    outputs = replies(real_engine, ["JSON:"] * 100, params)
    assert [output.finish_reason for output in outputs] == ["stop"] * 100
    assert len({output.text for output in outputs}) > 1
    for output in outputs:
        jsonschema.validate(json.loads(output.text), schema)


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r"[0-9]{3}-[a-c]+\."}, r"[0-9]{3}-[a-c]+\."),
        ({"choice": ["yes", "no way", "a.b|鬱"]}, r"yes|no way|a\.b\|鬱"),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'root ::= "a" [0-9] ("," [0-9])?'}, r"a\d(,\d)?"),
        ({"json": '{"type": "boolean"}'}, "true|false"),
    ],
)
def test_other_forms(engine, form, pattern):
    params = [
        SamplingParams(seed=seed, structured_outputs=StructuredOutputsParams(**form))
        for seed in range(20)
    ]
    for output in replies(engine, ["x"] * 20, params):
        assert output.finish_reason == "stop" and re.fullmatch(pattern, output.text)


def test_a_grammar_ends_before_min_tokens_only_if_it_must(engine):
    eager = SamplingParams(
        min_tokens=5,
        logit_bias=dict.fromkeys(engine.internals.inputs.vocabulary.eos_token_ids, 100),
    )
    assert reply(engine, "x", eager.replace(structured_outputs={"regex": "a+"})).text == "aaaaa"
    assert reply(engine, "x", eager.replace(structured_outputs={"regex": "ab"})).text == "ab"


def test_options_that_come_to_allow_nothing_say_so(engine):
    output = reply(engine, "x", SamplingParams(structured_outputs={"regex": "ab"}, bad_words=["b"]))
    assert (output.text, output.finish_reason) == (
        "a",
        "error",
    ) and "allow no token" in output.error


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_p": 1.5}, "min_p=1.5 is invalid"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens=9 exceeds max_tokens=8"),
        ({"logit_bias": {1: 101}}, "logit_bias=.* is invalid"),
        ({"logit_bias": {1: float("nan")}}, "logit_bias=.* is invalid"),
        ({"logit_bias": {"a": 1}}, "logit_bias=.* is invalid"),
        ({"logit_bias": {9999: 1}}, "logit_bias holds 9999"),
        ({"allowed_token_ids": []}, "allowed_token_ids=.* is invalid"),
        ({"allowed_token_ids": [9999]}, "allowed_token_ids holds 9999"),
        ({"allowed_token_ids": [5], "stop_token_ids": [5], "min_tokens": 1}, "allow no token"),
        ({"bad_words": [""]}, "bad_words=.* is invalid"),
        ({"bad_words": ["\ud800"]}, "bad_words"),
        ({"prompt_logprobs": 101}, "prompt_logprobs=101 is invalid"),
        ({"logits_processors": ["os.system"]}, "not a Python callable"),
        ({"structured_outputs": {}}, "exactly one of"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one of"),
        ({"structured_outputs": {"regexp": "a"}}, "did you mean 'regex'"),
        ({"structured_outputs": {"regex": "a"}, "ignore_eos": True}, "ignore_eos"),
        ({"structured_outputs": {"regex": "(a"}}, "structured_outputs is invalid.*unclosed"),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs is invalid"),
        ({"structured_outputs": {"json": {"type": "text"}}}, "structured_outputs is invalid.*text"),
        (
            {"structured_outputs": {"json": {"type": "array", "contains": {"const": 1}}}},
            "is invalid.*contains",
        ),
        (
            {"structured_outputs": {"json": {"type": "integer", "minimum": 2, "maximum": 1}}},
            "is invalid.*minimum",
        ),
        (
            {"structured_outputs": {"grammar": "start: missing"}},
            "structured_outputs is invalid.*missing",
        ),
        ({"structured_outputs": {"grammar": "root ::= ("}}, "structured_outputs is invalid"),
    ],
)
def test_bad_options_are_refused_on_admission(engine, settings, message):
    with pytest.raises(InvalidInputError, match=message):
        engine.generate("x", SamplingParams(**settings))


def test_hints_and_property_names_in_a_schema_are_accepted(engine):
    path = {"type": "string", "format": "path", "maxLength": 2}
    schema = {
        "type": "object",
        "propertyNames": {"enum": ["a", "b"]},
        "additionalProperties": {
            "type": "array",
            "items": path,
            "uniqueItems": True,
            "maxItems": 1,
        },
        "required": ["a"],
    }
    params = SamplingParams(seed=0, structured_outputs={"json": schema})
    jsonschema.validate(json.loads(reply(engine, [1], params).text), schema)
