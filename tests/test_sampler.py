import math
import random
from collections import Counter

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from helpers import ALL_KERNELS, INSTRUCTION_SETS
from microengine import SamplingParams
from microengine.sampling.sampler import Sampler, pack_rows
from microengine.sampling.state import SamplingState
from microengine_kernels import CpuKernels
from microengine_kernels import sampling as ops


@pytest.fixture(params=ALL_KERNELS)
def sampler(request):
    return Sampler(10**6, None if request.param == "reference" else CpuKernels(request.param, 2))


def state(prompt=(), output=(), **params):
    result = SamplingState(SamplingParams(**params), prompt)
    for token in output:
        result.record(token)
    return result


def draws(sampler, logits, count, **settings):
    rows = torch.as_tensor(logits).float().expand(count, -1)
    return [sample.token for sample in sampler(rows, [state(seed=seed, **settings) for seed in range(count)])]


def assert_drawn_from(tokens, probabilities):
    counts, support = Counter(tokens), [token for token, p in enumerate(probabilities) if p > 0]
    assert set(counts) == set(support)
    expected = [len(tokens) * probabilities[token] for token in support]
    chi_square = sum((counts[token] - e) ** 2 / e for token, e in zip(support, expected, strict=True))
    assert torch.special.gammaincc(torch.tensor((len(support) - 1) / 2), torch.tensor(chi_square / 2)) > 1e-3


PENALIZED = {
    "prompt": [0],
    "output": [1, 1, 2],
    "repetition_penalty": 2,
    "frequency_penalty": 0.5,
    "presence_penalty": 0.25,
}


def test_penalties_in_the_reference():
    rows = pack_rows([state(**PENALIZED), state()], torch.device("cpu"))
    assert ops._penalize(torch.tensor([[2, -1, 0.5, 3]] * 2), rows).tolist() == [[1, -3.25, -0.5, 3], [2, -1, 0.5, 3]]


def test_penalties_give_the_draws_of_the_penalised_logits(sampler):
    tokens = draws(sampler, [2, -1, 0.5, 3], 1000, temperature=3, **PENALIZED)
    assert tokens == draws(sampler, [1, -3.25, -0.5, 3], 1000, temperature=3, output=[1, 1, 2])
    assert len(set(tokens)) == 4


@pytest.mark.parametrize(("top_k", "top_p"), [(37, 1.0), (9, 1.0), (37, 0.8), (12, 0.7)])
def test_draws_follow_transformers_distribution(sampler, top_k, top_p):
    logits = torch.randn(1, 37, generator=torch.Generator().manual_seed(0))
    scores, prompt = logits.clone(), [0, 3, 5, 8, 3]
    stages = (
        RepetitionPenaltyLogitsProcessor(1.5),
        TemperatureLogitsWarper(1.3),
        TopKLogitsWarper(top_k),
        TopPLogitsWarper(top_p),
    )
    for stage in stages:
        scores = stage(torch.tensor([prompt]), scores)
    tokens = draws(
        sampler, logits, 4000, prompt=prompt, repetition_penalty=1.5, temperature=1.3, top_k=top_k, top_p=top_p
    )
    assert_drawn_from(tokens, scores.softmax(-1)[0].tolist())


def test_noise_is_new_at_each_position(sampler):
    own, tokens = state(seed=3), []
    for _ in range(600):
        tokens.append(sampler(torch.zeros(1, 5), [own])[0].token)
        own.record(tokens[-1])
    assert_drawn_from(tokens, [0.2] * 5)


@pytest.mark.parametrize(
    ("logits", "settings", "support"),
    [
        ([1, 3, 3, 0], {"temperature": 0}, {1}),
        ([2, 1, 1, 0], {"top_k": 2}, {0, 1, 2}),
        ([1, 0, 0, -1], {"top_p": 0.6}, {0, 1, 2}),
        ([0, 0, 0, 0], {"top_p": 1e-9}, {0, 1, 2, 3}),
        ([1, 0, -math.inf], {"top_k": 10**12}, {0, 1}),
        ([1, 0, -math.inf], {"top_k": -1, "temperature": 1e300}, {0, 1}),
        ([1, 1.01, 0], {"temperature": 1e-8}, {1}),
        ([1, 1.01, 0], {"temperature": 1e-40}, {1}),
        ([1, 1.01, 0], {"temperature": 5e-324}, {1}),
        ([1, 1.01, 0], {"top_k": 1, "top_p": 0.1, "temperature": 2}, {1}),
        ([1, 1.01, 0], {"top_p": 1e-300}, {1}),
        ([1, 9, 0], {"prompt": [0, 2], "repetition_penalty": 1e-300}, {0}),
        ([-1, 0, -1], {"prompt": [0, 1], "repetition_penalty": 1e300}, {1, 2}),
        ([1, math.nan], {}, {None}),
        ([1, math.inf], {"temperature": 0}, {None}),
        ([-math.inf] * 3, {}, {None}),
    ],
)
def test_ties_and_numeric_edges(sampler, logits, settings, support):
    assert set(draws(sampler, logits, 200, **settings)) == support


@pytest.mark.parametrize("kernels", INSTRUCTION_SETS)
def test_cpp_draws_the_references_tokens(kernels):
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    fast, reference = Sampler(10**6, CpuKernels(kernels, 2)), Sampler(10**6, None)
    for size in (1, 2, 15, 16, 17, 257, 1001, 49152):
        logits = torch.randn(40, size, generator=generator) * torch.linspace(0.1, 6, 40)[:, None]
        logits[::3] = logits[::3].round()
        logits[::5, 1::2] = -torch.inf
        states = [
            state(
                rng.choices(range(size), k=20),
                rng.choices(range(size), k=20),
                seed=rng.getrandbits(70) - 2**69,
                temperature=rng.choice([0, 0.3, 1, 2]),
                top_k=rng.choice([0, 0, 1, 5, 300]),
                top_p=rng.choice([1, 0.93, 0.47, 0.01]),
                repetition_penalty=rng.choice([1, 0.7, 1.5]),
                frequency_penalty=rng.choice([0, -1, 1]),
                presence_penalty=rng.choice([0, -2, 0.5]),
                logprobs=rng.choice([None, 0, 4]),
            )
            for _ in logits
        ]
        for form in (logits, logits.bfloat16(), logits.T.contiguous().T):
            before = form.clone()
            for ours, theirs in zip(fast(form, states), reference(form, states), strict=True):
                assert ours.token == theirs.token
                assert (ours.logprob is None) == (theirs.logprob is None)
                if ours.logprob:
                    assert ours.logprob.logprob == pytest.approx(theirs.logprob.logprob, abs=1e-4)
                    assert ours.logprob.top_logprobs == pytest.approx(theirs.logprob.top_logprobs, abs=1e-4)
            assert torch.equal(form, before)


def test_logprobs_come_from_the_raw_logits(sampler):
    logits = torch.tensor([[2, -1, 0.5, 3]])
    (sample,) = sampler(logits, [state([3], temperature=0, repetition_penalty=9, logprobs=2)])
    expected = logits.log_softmax(-1)[0].tolist()
    assert (sample.token, list(sample.logprob.top_logprobs)) == (0, [3, 0])
    assert sample.logprob.logprob == pytest.approx(expected[0])
    assert sample.logprob.top_logprobs == pytest.approx({3: expected[3], 0: expected[0]})
