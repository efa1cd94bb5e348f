"""Every implementation of the sampling ops, against a scalar oracle and against transformers."""

import math
import random
import struct
from collections import Counter

import pytest
import torch
import transformers

import microengine
from helpers import ALL_KERNELS, INSTRUCTION_SETS, masks_for
from microengine import InvalidInputError, SamplingParams
from microengine.core.sampling.sampler import Sample, Sampler
from microengine.core.sampling.state import SamplingState
from microengine_kernels import CpuKernels, cuda
from microengine_kernels import sampling as ops
from microengine_kernels.reference import sampling as sampling_reference
from microengine_kernels.rows import SETTING_COLUMNS
from microengine_kernels.transfer import HOST, upload
from sampling_oracle import expected_token, penalized, random_case

BEST = INSTRUCTION_SETS[0] if INSTRUCTION_SETS else "reference"
SEVERAL_SLICES = 9001  # for Triton, five slices and more than one tile of groups


class Subject:
    def __init__(self, name, device=HOST):
        self.name, self.device = name, device
        self.kernels = CpuKernels(name, 2) if name in INSTRUCTION_SETS else None
        self.sampler = Sampler(10**6, self.kernels, device, False)

    def samples(self, logits, draws):
        work = self.sampler.prepare(draws)
        return self.sampler.sample(
            logits.to(self.device), work, upload(work.uploads, self.device)
        ).wait()

    def tokens(self, logits, states):
        return [sample.token for sample in self.samples(logits, [(each, ()) for each in states])]

    def draws(self, logits, count, **settings):
        rows = torch.as_tensor(logits).float().expand(count, -1)
        return self.tokens(
            rows, [state(seed=seed, size=rows.shape[1], **settings) for seed in range(count)]
        )


@pytest.fixture(params=[*ALL_KERNELS, "triton", pytest.param("cuda", marks=pytest.mark.gpu)])
def subject(request):
    if request.param == "triton":
        request.getfixturevalue("interpreted_triton")
    return Subject(request.param, torch.device("cuda", 0) if request.param == "cuda" else HOST)


# Triton's interpreter is too slow for thousands of samples. It is held to the same oracle, token
# for token.
@pytest.fixture(params=[*ALL_KERNELS, pytest.param("cuda", marks=pytest.mark.gpu)])
def quick(request):
    return Subject(request.param, torch.device("cuda", 0) if request.param == "cuda" else HOST)


def state(prompt=(), output=(), size=1, params=None, choice=0, **settings):
    params = params or SamplingParams(**settings)
    result = SamplingState(params, prompt, masks_for(params, size), choice)
    for token in output:
        result.record(token)
    return result


def assert_drawn_from(tokens, probabilities):
    counts, support = Counter(tokens), [token for token, p in enumerate(probabilities) if p > 0]
    assert set(counts) == set(support)
    expected = [len(tokens) * probabilities[token] for token in support]
    chi_square = sum(
        (counts[token] - e) ** 2 / e for token, e in zip(support, expected, strict=True)
    )
    assert (
        torch.special.gammaincc(torch.tensor((len(support) - 1) / 2), torch.tensor(chi_square / 2))
        > 1e-3
    )


FORMS = {
    "float32": lambda x: x,
    "bfloat16": torch.Tensor.bfloat16,
    "float16": torch.Tensor.half,
    "transposed": lambda x: x.T.contiguous().T,
    "sliced": lambda x: torch.cat([x, x], dim=1).bfloat16()[:, : x.shape[1]],
}


@pytest.mark.grid
@pytest.mark.parametrize("size", [1, 2, 15, 17, 33, 257, 1001, 4999])
def test_random_options_match_the_scalar_statement(subject, size):
    rng = random.Random(size)
    for form in FORMS.values():
        logits, cases = random_case(rng, 6 if subject.name == "triton" else 30, size)
        logits = form(logits)
        before, draws = logits.clone(), []
        for (
            params,
            prompt,
            output,
        ) in cases:  # some of the output is recent: drafted, or not yet seen by the host
            recorded = len(output) - rng.choice([0, 0, min(len(output), 1), min(len(output), 4)])
            draws.append((state(prompt, output[:recorded], size, params), output[recorded:]))
        expected = [
            expected_token(row, *case) for row, case in zip(logits.tolist(), cases, strict=True)
        ]
        assert [sample.token for sample in subject.samples(logits, draws)] == expected
        assert torch.equal(logits, before)


@pytest.mark.grid
@pytest.mark.parametrize(
    ("spread", "settings"),
    [
        (3, {"temperature": 0}),
        (3, {"min_p": 0.01}),
        (3, {"top_k": 20, "top_p": 0.5, "temperature": 3}),
        (0.3, {}),
        (0.3, {"top_p": 0.3}),
        (0.3, {"top_k": 500}),
        (0.3, {"top_k": 50, "allowed_token_ids": [5, *range(6100, 6200), 9000]}),
    ],
)
def test_a_row_of_several_slices_gets_its_token_alone_and_in_a_batch(subject, spread, settings):
    generator = torch.Generator().manual_seed(0)
    logits = (torch.randn(2, SEVERAL_SLICES, generator=generator) * spread).bfloat16()
    prompt = logits[0].topk(1100).indices.tolist()  # more than one tile of entries
    params = [SamplingParams(seed=seed, repetition_penalty=2, **settings) for seed in range(2)]
    expected = [
        expected_token(row, each, set(prompt), [])
        for row, each in zip(logits.tolist(), params, strict=True)
    ]
    states = [state(prompt, size=SEVERAL_SLICES, params=each) for each in params]
    assert subject.tokens(logits, states) == expected
    assert subject.tokens(logits[1:], states[1:]) == expected[1:]


def test_ties_and_broken_logits_are_seen_across_slices(subject):
    logits = torch.zeros(3, SEVERAL_SLICES)
    logits[:, [2047, 2048, 9000]] = 1
    logits[2, 5000] = math.nan
    states = [
        state(temperature=0),
        state(temperature=0, output=[2047], presence_penalty=1),
        state(size=SEVERAL_SLICES, allowed_token_ids=[0]),
    ]
    assert subject.tokens(logits, states) == [2047, 2048, -1]


def test_negative_recent_tokens_are_ignored(subject):
    # An id that wrapped around, was clamped, or reached the row before would penalise a winner.
    logits = torch.tensor([[3.0, 0, 0, 2], [2, 0, 0, 3], [0, 3, 2, 0], [0, 3, 0, 2]])
    recent = [[-1, -4], [-1, -3], [-1, 1, -2], [-1, -(2**31)]]
    draws = [(state(output=[0, 0], temperature=0, frequency_penalty=0.25), recent[0])]
    draws += [(state(temperature=0, presence_penalty=2), tokens) for tokens in recent[1:]]
    assert [sample.token for sample in subject.samples(logits, draws)] == [0, 3, 2, 1]


@pytest.mark.grid
@pytest.mark.parametrize("tail", [-14, -11, -8])
def test_top_p_is_exact_when_a_light_tail_decides_it(subject, tail):
    logits = torch.randn(3001, generator=torch.Generator().manual_seed(0)) + tail
    logits[:8] = 0.1 * torch.arange(8)
    weights = logits.double().softmax(-1)
    for edge in (weights[4:8].sum().item(), weights[:8].sum().item()):
        for top_p in (edge * (1 - 2e-5), min(1, edge * (1 + 2e-5))):
            params = [
                SamplingParams(seed=seed, top_p=top_p)
                for seed in range(4 if subject.name == "triton" else 20)
            ]
            expected = [expected_token(logits.tolist(), each, [], []) for each in params]
            assert (
                subject.tokens(
                    logits.expand(len(params), -1), [state(params=each) for each in params]
                )
                == expected
            )


def test_the_table_follows_sequences_as_they_grow_and_leave(quick):
    rng, logits = random.Random(0), torch.randn(4, 400, generator=torch.Generator().manual_seed(0))

    def newcomer():
        return state(
            rng.choices(range(400), k=rng.randint(0, 70)),
            seed=1,
            repetition_penalty=2,
            frequency_penalty=1,
        )

    states = [newcomer() for _ in logits]
    for step in range(150):
        tokens = quick.tokens(logits, states)
        for row, each, token in zip(logits.tolist(), states, tokens, strict=True):
            assert step % 5 or token == expected_token(
                row, each.params, each.prompt_token_ids, each.output
            )
            each.record(token)
        if step % 20 == 0:
            quick.sampler.packer.release(states.pop())
            states.append(newcomer())


PENALIZED = {"repetition_penalty": 2, "frequency_penalty": 0.5, "presence_penalty": 0.25}


@pytest.mark.parametrize("form", FORMS)
def test_apply_penalties_is_in_place(form):
    logits = FORMS[form](torch.tensor([[2, -1, 0.5, 3]] * 2))
    microengine.apply_penalties(
        logits, [SamplingParams(**PENALIZED), SamplingParams()], [[0], [1]], [[1, 1, 2], [2]]
    )
    assert logits.tolist() == [[1, -3.25, -0.5, 3], [2, -1, 0.5, 3]]

    logits, cases = random_case(random.Random(0), 20, 97)
    logits = FORMS[form](logits)
    expected = [
        [penalized(x, token, *case) for token, x in enumerate(row)]
        for row, case in zip(logits.tolist(), cases, strict=True)
    ]
    assert microengine.apply_penalties(logits, *zip(*cases, strict=True)) is logits
    torch.testing.assert_close(logits, torch.tensor(expected).to(logits.dtype))


def test_the_repetition_penalty_is_transformers():
    logits, ids = torch.randn(3, 50), torch.randint(50, (3, 20))
    expected = transformers.RepetitionPenaltyLogitsProcessor(1.3)(ids, logits.clone())
    microengine.apply_penalties(
        logits, SamplingParams(repetition_penalty=1.3), ids[:, :9], ids[:, 9:]
    )
    assert torch.equal(logits, expected)


@pytest.mark.parametrize("form", FORMS)
def test_cpu_logits_take_the_cpu_kernel_on_a_machine_with_cuda(monkeypatch, form):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.delattr(sampling_reference, "sample")
    cuda.runs_triton.cache_clear()
    logits, cases = random_case(random.Random(1), 12, 301)
    logits = FORMS[form](logits)
    tokens = microengine.sample(logits, *zip(*cases, strict=True))
    assert tokens.dtype == torch.int64
    assert tokens.tolist() == [
        expected_token(row, *case) for row, case in zip(logits.tolist(), cases, strict=True)
    ]
    assert microengine.sample(logits[:0], [], [], []).shape == (0,)
    assert microengine.apply_penalties(logits[:0], [], [], []).shape == (0, 301)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.zeros(4), SamplingParams()), r"\[rows, vocabulary\], got torch.float32 \(4,\)"),
        (
            (torch.zeros(2, 4), [SamplingParams()]),
            "params must hold a SamplingParams for each of the 2 rows",
        ),
        (
            (torch.zeros(2, 4), SamplingParams(), [1, 2]),
            "prompt_token_ids must hold a list for each",
        ),
        ((torch.zeros(1, 4), SamplingParams(), [[]], [[4]]), "output_token_ids holds 4"),
        ((torch.zeros(1, 4), SamplingParams(logit_bias={9: 1})), "logit_bias holds 9"),
        ((torch.zeros(1, 4), SamplingParams(bad_words=["a"])), "bad_words needs a tokenizer"),
        (
            (torch.zeros(1, 4), SamplingParams(logits_processors=[lambda ids, x: 1 / 0])),
            "ZeroDivisionError",
        ),
    ],
)
def test_sample_refuses_bad_input(arguments, message):
    with pytest.raises(InvalidInputError, match=message):
        microengine.sample(*arguments)


@pytest.mark.grid
@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"),
    [(37, 1.0, 0), (9, 1.0, 0), (37, 0.8, 0), (12, 0.7, 0), (37, 1.0, 0.2), (20, 0.8, 0.1)],
)
def test_draws_follow_transformers_distribution(quick, top_k, top_p, min_p):
    logits = torch.randn(1, 37, generator=torch.Generator().manual_seed(0))
    scores, prompt = logits.clone(), [0, 3, 5, 8, 3]
    for stage in (
        transformers.RepetitionPenaltyLogitsProcessor(1.5),
        transformers.TemperatureLogitsWarper(1.3),
        transformers.MinPLogitsWarper(min_p),
        transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(top_p),
    ):
        scores = stage(torch.tensor([prompt]), scores)
    settings = {
        "repetition_penalty": 1.5,
        "temperature": 1.3,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
    }
    assert_drawn_from(
        quick.draws(logits, 4000, prompt=prompt, **settings), scores.softmax(-1)[0].tolist()
    )


@pytest.mark.grid
@pytest.mark.parametrize("top_p", [1, 0.95])
def test_a_flat_tail_of_a_large_vocabulary_gets_its_tenth(top_p):
    size, head = 151_936, [0.5, 0.3, 0.1]
    logits = torch.full((size,), math.log(0.1 / (size - 3)))
    logits[:3] = torch.tensor(head).log()
    tokens = Subject(BEST).draws(
        logits, 30_000, top_p=top_p
    )  # the tail is one tie, so top-p keeps it whole
    assert_drawn_from(
        [token if token < 3 else 3 + token * 50 // size for token in tokens], head + [0.1 / 50] * 50
    )
    tail = [token for token in tokens if token >= 3]
    assert_drawn_from([token % 64 for token in tail], [1 / 64] * 64)
    assert len(set(tail)) > 0.98 * len(tail)  # coarse noise would favour a few ids


@pytest.mark.grid
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda i: state(seed=2 * i), lambda i: state(seed=2 * i + 1)),
        (lambda i: state(seed=i), lambda i: state(seed=i, choice=1)),
        (lambda i: state(seed=i), lambda i: state(seed=i, output=[0])),
        (lambda i: state(seed=2 * i, output=[0]), lambda i: state(seed=2 * i + 1)),
        (lambda i: state(seed=2 * i, choice=1), lambda i: state(seed=2 * i + 1)),
    ],
)
def test_neighbouring_seeds_choices_and_positions_are_independent(first, second):
    logits = torch.zeros(10_000, 6)
    a, b = (
        Subject(BEST).tokens(logits, [make(i) for i in range(len(logits))])
        for make in (first, second)
    )
    assert_drawn_from([6 * x + y for x, y in zip(a, b, strict=True)], [1 / 36] * 36)


@pytest.mark.parametrize("key", [(0, 0), (0, 3), (3, 0), (3, 3), (0x9E3779B9, 0x7F4A7C15)])
def test_one_sequences_draws_are_independent_whatever_its_key(key):
    own = state()
    columns = [SETTING_COLUMNS["key_low"], SETTING_COLUMNS["key_high"]]
    own.settings[columns] = struct.unpack("=2i", struct.pack("=2I", *key))
    samples = Subject(BEST).samples(
        torch.zeros(20_000, 6), [(own, range(length)) for length in range(20_000)]
    )
    pairs = zip(samples[::2], samples[1::2], strict=True)
    assert_drawn_from([6 * x.token + y.token for x, y in pairs], [1 / 36] * 36)


@pytest.mark.grid
@pytest.mark.parametrize(
    ("logits", "settings", "support"),
    [
        ([1, 3, 3, 0], {"temperature": 0}, {1}),
        ([2, 1, 1, 0], {"top_k": 2}, {0, 1, 2}),
        ([1, 0, 0, -1], {"top_p": 0.6}, {0, 1, 2}),
        ([0, 0, 0, 0], {"top_p": 1e-9}, {0, 1, 2, 3}),
        ([1, 0, 1], {"min_p": 1}, {0, 2}),
        ([1, 0, -math.inf], {"top_k": 10**12}, {0, 1}),
        ([1, 0, -math.inf, -math.inf], {"top_k": 3}, {0, 1}),
        ([1, 0, -math.inf], {"top_k": -1, "temperature": 1e300}, {0, 1}),
        ([1, 1.01, 0], {"temperature": 1e-8}, {1}),
        ([1, 1.01, 0], {"temperature": 1e-40}, {1}),
        ([1, 1.01, 0], {"temperature": 5e-324}, {1}),
        ([1, 1.01, 0], {"top_k": 1, "top_p": 0.1, "temperature": 2}, {1}),
        ([1, 1.01, 0], {"top_p": 1e-300}, {1}),
        ([1, 9, 0], {"prompt": [0, 2], "repetition_penalty": 1e-300}, {0}),
        ([-1, 0, -1], {"prompt": [0, 1], "repetition_penalty": 1e300}, {1, 2}),
        ([0, 0, 0], {"allowed_token_ids": [0, 1], "logit_bias": {2: 100}}, {0, 1}),
        ([1, math.nan], {}, {-1}),
        ([1, math.inf], {"temperature": 0}, {-1}),
        ([-math.inf] * 3, {}, {-1}),
    ],
)
def test_ties_and_numeric_edges(subject, logits, settings, support):
    assert (
        set(subject.draws(logits, 16 if subject.name == "triton" else 200, **settings)) == support
    )


def test_logprobs_come_from_the_raw_logits_and_break_ties_by_id(subject):
    logits = (
        (torch.randn(3, 700, generator=torch.Generator().manual_seed(0)) * 2).round().bfloat16()
    )
    states = [state(temperature=0, logit_bias={5: 100}, logprobs=count) for count in (None, 0, 30)]
    plain, own, best = subject.samples(logits, [(each, ()) for each in states])
    expected = logits.double().log_softmax(-1)
    assert (plain, own.logprob.top_logprobs) == (Sample(5, None), {})
    assert [own.logprob.logprob, best.logprob.logprob] == pytest.approx(
        expected[1:, 5].tolist(), abs=1e-5
    )
    values, ids = expected[2].sort(descending=True, stable=True)
    assert list(best.logprob.top_logprobs) == ids[:30].tolist()
    assert list(best.logprob.top_logprobs.values()) == pytest.approx(values[:30].tolist(), abs=1e-5)


@pytest.mark.parametrize("count", [0, 130])
def test_logprobs_of_several_slices_match_float64(subject, count):
    logits = torch.randn(4, SEVERAL_SLICES, generator=torch.Generator().manual_seed(0))
    logits[0] *= 10
    logits[1] += 1000
    logits[2, :5000] = -math.inf
    logits[3, 77] = 18  # each of the others is too light to change a float32 sum
    tokens = torch.tensor([0, 9000, 3, 77], dtype=torch.int32)
    values, best = ops.logprobs(
        logits.to(subject.device), tokens.to(subject.device), count, subject.kernels
    )

    ranked = logits.sort(descending=True, stable=True).indices[:, :count]
    expected = logits.double().log_softmax(-1).gather(1, torch.cat([tokens[:, None], ranked], 1))
    assert best.tolist() == ranked.tolist()
    torch.testing.assert_close(values.cpu().double(), expected, rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_logprobs_have_the_same_bits_wherever_a_row_lies(subject, dtype):
    size = 4112  # a multiple of 16, for which Triton compiles wider loads
    row = (torch.randn(size, generator=torch.Generator().manual_seed(0)) * 3).to(dtype)

    def logprobs(num_rows, offset, stride):
        memory = torch.full((offset + num_rows * stride,), math.nan, dtype=dtype)
        logits = memory.to(subject.device)[offset:].view(num_rows, stride)[:, :size]
        logits.copy_(row)
        tokens = torch.full((num_rows,), 7, dtype=torch.int32, device=subject.device)
        return ops.logprobs(logits, tokens, 2, subject.kernels)[0].tolist()

    alone = logprobs(num_rows=1, offset=0, stride=size)
    assert logprobs(num_rows=1, offset=1, stride=size) == alone
    assert logprobs(num_rows=3, offset=0, stride=size + 3) == alone * 3


@pytest.mark.parametrize("broken", [[0, math.nan], [0, math.inf], [-math.inf, -math.inf]])
def test_logprobs_of_a_broken_row_are_nan(subject, broken):
    logits = torch.tensor([broken, [0, 0]], device=subject.device)
    tokens = torch.zeros(2, dtype=torch.int32, device=subject.device)
    values, _ = ops.logprobs(logits, tokens, 0, subject.kernels)
    assert values[:, 0].tolist() == pytest.approx([math.nan, -math.log(2)], nan_ok=True)


def test_logits_with_more_rows_than_the_inputs_are_refused(subject):
    logits = torch.zeros(3, 5, device=subject.device)
    work = subject.sampler.prepare([(state(size=5), ())] * 2)
    rows = subject.sampler.packer.unpack(work.rows, upload(work.uploads, subject.device))
    tokens = torch.zeros(2, dtype=torch.int32, device=subject.device)
    message = "the logits have 3 rows, but the inputs have 2"
    for draw in (ops.sample, ops.sample_and_process):
        with pytest.raises(ValueError, match=message):
            draw(logits, rows, subject.kernels)
    with pytest.raises(ValueError, match=message):
        ops.logprobs(logits, tokens, 1, subject.kernels)
