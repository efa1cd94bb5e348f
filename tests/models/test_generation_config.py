"""generation_config.json means what it means to transformers, which is the oracle."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from helpers import greedy, reply
from microengine import Engine, ModelLoadError
from tiny_checkpoints import edit_json

PROMPT = [5, 6, 7]


def configure(folder, **settings):
    edit_json(folder / "generation_config.json", **settings)
    return folder


def theirs(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    return model.generate(torch.tensor([PROMPT]), max_new_tokens=12)[0, len(PROMPT) :].tolist()


def ours(folder):
    with Engine(folder, dtype="float32") as engine:
        return reply(engine, PROMPT, engine.default_params.replace(max_tokens=12)).token_ids


@pytest.mark.parametrize(
    "setting",
    [
        lambda plain: {"suppress_tokens": plain[2:5]},
        lambda plain: {"begin_suppress_tokens": plain[:2]},
        lambda plain: {"bad_words_ids": [plain[1:3]]},
        lambda plain: {"eos_token_id": plain[2], "min_new_tokens": 6},
    ],
    ids=["suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "min_new_tokens"],
)
def test_a_setting_gives_transformers_tokens(folder, setting):
    plain = theirs(configure(folder, do_sample=False))
    configure(folder, **setting(plain))
    assert ours(folder) == theirs(folder) != plain


def test_no_repeat_ngram_size_gives_transformers_tokens(folder):
    plain = theirs(configure(folder, do_sample=False, suppress_tokens=list(range(6, 259))))
    configure(folder, no_repeat_ngram_size=2)
    assert ours(folder) == theirs(folder) != plain


def test_suppressed_tokens_are_not_drawn_whatever_the_params(folder):
    with Engine(configure(folder, suppress_tokens=[5, 6])) as engine:
        assert set(reply(engine, "abc", greedy(9, allowed_token_ids=[5, 6, 7])).token_ids) == {7}


def test_penalties_and_stop_strings_are_the_defaults(folder):
    configure(folder, presence_penalty=1.5, frequency_penalty=0.5, stop_strings=["ab"])
    with Engine(folder) as engine:
        params = engine.default_params
    assert (params.presence_penalty, params.frequency_penalty) == (1.5, 0.5)
    assert list(params.stop) == ["ab"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_beams", 4),
        ("typical_p", 0.5),
        ("forced_eos_token_id", 3),
        ("sequence_bias", [[[5], 1.0]]),
        ("suppress_tokens", "all"),
        ("presence_penalty", "high"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(folder, name, value):
    with pytest.raises(ModelLoadError, match=rf"generation_config\.json: .*{name}"):
        Engine(configure(folder, do_sample=True, **{name: value}))


def test_settings_that_change_nothing_are_accepted(folder):
    plain = ours(configure(folder, do_sample=False))
    assert ours(configure(folder, num_beams=1, typical_p=0.5, use_cache=False)) == plain
