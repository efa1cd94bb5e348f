import math

import msgspec
import numpy
import pytest

from microengine import Engine, EngineConfig, InvalidInputError, SamplingParams


@pytest.mark.parametrize(
    "name",
    [
        "temperature",
        "top_p",
        "repetition_penalty",
        "frequency_penalty",
        "presence_penalty",
        "max_tokens",
    ],
)
@pytest.mark.parametrize("value", [math.nan, math.inf, numpy.float32("nan")])
def test_a_parameter_that_is_not_finite(name, value):
    with pytest.raises(InvalidInputError, match=f"{name} must be a finite number") as raised:
        SamplingParams(**{name: value})
    assert isinstance(raised.value, ValueError) and raised.value.param == name


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        (SamplingParams, {"temprature": 1}, "did you mean 'temperature'"),
        (SamplingParams, {"zzz": 1}, "the options are allowed_token_ids, "),
        (SamplingParams, {"temperature": -1}, "temperature=-1 .* >= 0"),
        (SamplingParams, {"temperature": 10**400}, "temperature=1000"),
        (SamplingParams, {"top_p": 0}, "top_p=0 .* > 0"),
        (SamplingParams, {"top_k": 1.5}, "top_k=1.5 .*int"),
        (SamplingParams, {"presence_penalty": 2.5}, "<= 2"),
        (SamplingParams, {"max_tokens": -1}, ">= 0"),
        (SamplingParams, {"max_tokens": True}, "got `bool`"),
        (SamplingParams, {"stop": [""]}, "length >= 1"),
        (SamplingParams, {"seed": "1"}, "seed='1'"),
        (SamplingParams().replace, {"top_p": 2}, "<= 1"),
        (Engine, {"max_num_seq": 4}, "did you mean 'max_num_seqs'"),
        (Engine, {"dtype": "half"}, "one of auto, bfloat16, float16, float32"),
        (Engine, {"block_size": 3}, "multiple of 2"),
        (Engine, {"num_threads": 0}, "num_threads=0"),
        (Engine, {"model": None}, "model=None"),
    ],
)
def test_bad_options(kind, options, cause):
    with pytest.raises(InvalidInputError, match=cause):
        kind(**options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": "gpu"}, "device='gpu' cannot be used"),
        ({"device": "cuda:99"}, "device='cuda:99' cannot be used"),
        ({"device": "meta"}, "device='meta' cannot be used"),
        ({"max_model_len": 5000}, "beyond the model's context of 2048"),
        ({"num_kv_blocks": 2**31 - 1}, "num_kv_blocks=2147483647 .*at most"),
        ({"revision": "main"}, "is a folder"),
    ],
)
def test_options_that_the_model_or_machine_cannot_meet(tiny, options, cause):
    with pytest.raises(InvalidInputError, match=cause):
        Engine(tiny(), **options)


def test_options_are_frozen_values():
    params = SamplingParams(
        stop="x",
        stop_token_ids=[numpy.int64(3)],
        max_tokens=numpy.int64(4),
        temperature=numpy.float32(0.5),
    )
    assert params == SamplingParams(stop=["x"], stop_token_ids=(3,), max_tokens=4, temperature=0.5)
    assert msgspec.json.decode(msgspec.json.encode(params), type=SamplingParams) == params
    with pytest.raises(AttributeError):
        EngineConfig().dtype = "float32"
