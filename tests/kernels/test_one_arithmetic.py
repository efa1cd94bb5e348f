"""Every instruction set gives the portable kernels' tokens and logprobs, to the bit."""

import hashlib

import pytest
import torch

import tiny_families
import tiny_loras
from helpers import INSTRUCTION_SETS, REAL_MODEL, random_prompts, replies, reply
from microengine import Engine, SamplingParams
from schedules import mixed_params

PROMPTS = random_prompts([290, 1, 17, 30])


def assert_all_agree(model, **options):
    found = []
    for name in INSTRUCTION_SETS:
        with Engine(model, cpu_kernels=name, **options) as engine:
            found.append(replies(engine, PROMPTS, mixed_params(4, 12)))
    assert all(each == found[-1] for each in found)


@pytest.mark.grid
@pytest.mark.parametrize("name", tiny_families.NATIVE)
def test_each_family(family, name):
    assert_all_agree(family(name, torch.bfloat16))


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "float32", "logprobs_mode": "processed_logprobs"},
        {"dtype": "float16"},
        {"quantization": "int8"},
        {"quantization": "int4"},
    ],
)
def test_each_precision(tiny, options):
    assert_all_agree(tiny("odd_sizes", torch.bfloat16), **options)


def test_an_adapter(tiny, tmp_path):
    assert_all_agree(tiny_loras.save(tiny("odd_sizes"), tmp_path, r=3))


def test_a_real_reply_has_these_bits_on_every_machine():
    """A machine that fails this has a fault. If the arithmetic changes, so must its name."""
    params = SamplingParams(max_tokens=48, temperature=0.8, top_p=0.95, seed=1, logprobs=0)
    with Engine(REAL_MODEL) as engine:
        output = reply(engine, "The three longest rivers in the world are", params)
        name = engine.internals.core.runner.model.backend.arithmetic
    bits = [(entry.token_id, entry.logprob.hex()) for entry in output.logprobs]
    digest = hashlib.sha256(repr(bits).encode()).hexdigest()[:16]
    assert (name, digest) == ("cpu-1", "830d6fe9bb005edf")
