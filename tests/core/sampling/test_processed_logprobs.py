"""`logprobs_mode="processed_logprobs"` in every sampler, against transformers' processors."""

import math
import random

import pytest
import torch
import transformers

from helpers import ALL_KERNELS, INSTRUCTION_SETS, PLAIN, masks_for, random_prompts, replies, reply
from microengine import Engine, SamplingParams
from microengine.core.sampling.sampler import Sample, Sampler
from microengine.core.sampling.state import SamplingState
from microengine_kernels import CpuKernels
from microengine_kernels import sampling as ops
from microengine_kernels.transfer import HOST, upload
from sampling_oracle import expected_logprobs, random_case

SEVERAL_SLICES = 9001  # for Triton, five slices and more than one tile of groups
PROCESSED = {"logprobs_mode": "processed_logprobs"}


class Subject:
    def __init__(self, name, device):
        self.name = name
        self.device = device
        self.kernels = CpuKernels(name, 2) if name in INSTRUCTION_SETS else None

    def samples(self, logits, draws, processed=True, num_tokens=10**6):
        sampler = Sampler(
            num_tokens, self.kernels, self.device, False, processed_logprobs=processed
        )
        work = sampler.prepare(draws)
        uploaded = upload(work.uploads, self.device)
        return sampler.sample(logits.to(self.device), work, uploaded).wait()

    def distributions(self, logits, draws):
        """Returns the logprob of every token in each row."""
        sampler = Sampler(10**6, self.kernels, self.device, False)
        work = sampler.prepare(draws)
        rows = sampler.packer.unpack(work.rows, upload(work.uploads, self.device))
        _, processed = ops.sample_and_process(logits.to(self.device), rows, self.kernels)
        return processed.cpu().double().log_softmax(-1)


@pytest.fixture(params=[*ALL_KERNELS, "triton", pytest.param("cuda", marks=pytest.mark.gpu)])
def subject(request):
    if request.param == "triton":
        request.getfixturevalue("interpreted_triton")
    return Subject(request.param, torch.device("cuda", 0) if request.param == "cuda" else HOST)


def draw(params, size, prompt=(), output=(), num_recent=0):
    """The last `num_recent` tokens of the output are drafts."""
    state = SamplingState(params, prompt, masks_for(params, size))
    num_recorded = max(len(output) - num_recent, 0)
    for token in output[:num_recorded]:
        state.record(token)
    return state, output[num_recorded:]


def processed_by_transformers(logits, params, prompt):
    """Returns float64 logprobs. A greedy row gets no temperature or filter, as in vLLM."""
    stages = []
    if params.allowed_token_ids:
        forbidden = set(range(len(logits))) - set(params.allowed_token_ids)
        stages.append(transformers.SuppressTokensLogitsProcessor(list(forbidden)))
    if params.logit_bias:
        biases = {(token,): bias for token, bias in params.logit_bias.items()}
        stages.append(transformers.SequenceBiasLogitsProcessor(biases))
    stages.append(transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty))
    if params.temperature:
        stages.append(transformers.TemperatureLogitsWarper(params.temperature))
        stages.append(transformers.MinPLogitsWarper(params.min_p))
        stages.append(transformers.TopKLogitsWarper(params.top_k or len(logits)))
        stages.append(transformers.TopPLogitsWarper(params.top_p))
    process = transformers.LogitsProcessorList(stages)
    return process(torch.tensor([prompt]), logits.double()[None])[0].log_softmax(-1)


def assert_reports(entry, expected, count, tolerance=2e-5):
    values, ids = expected.sort(descending=True, stable=True)
    count = min(count, int(values.isfinite().sum()))
    assert entry.logprob == pytest.approx(expected[entry.token_id].item(), abs=tolerance)
    assert list(entry.top_logprobs) == ids[:count].tolist()
    assert list(entry.top_logprobs.values()) == pytest.approx(
        values[:count].tolist(), abs=tolerance
    )


SETTINGS = [
    {},
    {"temperature": 0.6},
    {"top_k": 3},
    {"top_k": 500, "temperature": 2},
    {"top_p": 0.3},
    {"top_p": 0.9, "temperature": 1.5},
    {"min_p": 0.1},
    {"top_k": 40, "top_p": 0.8, "min_p": 0.01, "temperature": 1.3, "repetition_penalty": 1.5},
    {"allowed_token_ids": [3, 5, 30, 36], "logit_bias": {5: 2.5}},
    {"temperature": 0, "top_k": 1, "top_p": 0.1, "min_p": 0.9, "repetition_penalty": 1.5},
]


@pytest.mark.grid
@pytest.mark.parametrize(("size", "spread"), [(37, 1), (SEVERAL_SLICES, 3), (SEVERAL_SLICES, 0.3)])
def test_the_distribution_is_that_of_transformers_processors(subject, size, spread):
    logits = torch.randn(len(SETTINGS), size, generator=torch.Generator().manual_seed(1)) * spread
    params = [SamplingParams(seed=1, logprobs=20, **settings) for settings in SETTINGS]
    prompts = logits.topk(4).indices.tolist()
    draws = [draw(each, size, prompt) for each, prompt in zip(params, prompts, strict=True)]
    expected = torch.stack(list(map(processed_by_transformers, logits, params, prompts)))

    torch.testing.assert_close(subject.distributions(logits, draws), expected, rtol=0, atol=2e-5)
    for sample, row in zip(subject.samples(logits, draws), expected, strict=True):
        assert_reports(sample.logprob, row, 20)


@pytest.mark.grid
@pytest.mark.parametrize("size", [1, 17, 257, 2500])
def test_random_options_with_ties_match_the_scalar_statement(subject, size):
    rng = random.Random(size)
    logits, cases = random_case(rng, 12 if subject.name == "triton" else 60, size)
    logits = logits.bfloat16()
    before = logits.clone()
    draws = [
        draw(params.replace(logprobs=5), size, prompt, output, rng.choice([0, 1, 4]))
        for params, prompt, output in cases
    ]
    samples = subject.samples(logits, draws)
    distributions = subject.distributions(logits, draws)

    raw = subject.samples(logits, draws, processed=False)
    assert [sample.token for sample in samples] == [sample.token for sample in raw]
    assert torch.equal(logits, before)
    for row, case, sample, actual in zip(logits, cases, samples, distributions, strict=True):
        expected = expected_logprobs(row.tolist(), *case)
        if not expected:
            assert sample == Sample(-1)
            continue
        finite = {token: value for token, value in enumerate(actual.tolist()) if value > -math.inf}
        assert finite == pytest.approx(expected, rel=1e-6, abs=2e-5)
        assert sample.logprob.logprob == pytest.approx(expected[sample.token], abs=2e-5)
        assert len(sample.logprob.top_logprobs) == min(5, len(expected))


def test_a_row_has_the_same_bits_alone_in_a_batch_and_after_drafts(subject):
    size = 2500
    logits, cases = random_case(random.Random(0), 6, size)
    cases = [(params.replace(logprobs=4), prompt, output) for params, prompt, output in cases]
    alone = [
        subject.samples(row[None], [draw(params, size, prompt, output)])[0]
        for row, (params, prompt, output) in zip(logits, cases, strict=True)
    ]
    drafted = [draw(params, size, prompt, output, 3) for params, prompt, output in cases]
    silent = draw(SamplingParams(), size)
    wordy = draw(SamplingParams(logprobs=100), size)
    crowd = subject.samples(torch.cat([logits[:2], logits]), [silent, wordy, *drafted])
    assert crowd[0].logprob is None
    assert crowd[2:] == alone


@pytest.mark.parametrize(
    ("logits", "settings", "weights"),
    [
        ([0, 0, 0, 0], {"top_p": 1e-9}, {0: 1, 1: 1, 2: 1, 3: 1}),
        ([1, 0, 0, -1], {"top_p": 0.6}, {0: math.e, 1: 1, 2: 1}),
        ([1, 0, 1], {"min_p": 1}, {0: 1, 2: 1}),
        ([1, 0, -math.inf, -math.inf], {"top_k": 3}, {0: math.e, 1: 1}),
        ([1, 0, -math.inf], {"temperature": 1e300, "top_p": 0.9}, {0: 1, 1: 1}),
        ([1, 1.01, 0], {"temperature": 5e-324, "top_p": 0.9}, {1: 1}),
        ([1, 1.01, 0], {"top_p": 1e-300}, {1: 1}),
        ([3e38, -3e38], {"top_p": 1 - 1e-7}, {0: 1}),
        ([1, 0, -math.inf], {"temperature": 0, "top_k": 1}, {0: math.e, 1: 1}),
    ],
)
def test_ties_and_numeric_edges_leave_out_what_cannot_be_drawn(subject, logits, settings, weights):
    params = SamplingParams(seed=0, logprobs=4, **settings)
    (sample,) = subject.samples(torch.tensor([logits]).float(), [draw(params, len(logits))])
    total = sum(weights.values())
    expected = {token: math.log(weight / total) for token, weight in weights.items()}
    assert sample.logprob.top_logprobs == pytest.approx(expected, abs=1e-6)
    assert sample.logprob.logprob == sample.logprob.top_logprobs[sample.token]


@pytest.mark.grid
def test_a_token_on_the_very_edge_of_top_p_has_a_finite_logprob(subject):
    logits = torch.randn(60, generator=torch.Generator().manual_seed(0)) * 0.1
    edges = logits.double().softmax(-1).sort(descending=True).values.cumsum(-1)[:4].tolist()
    seeds = range(3 if subject.name == "triton" else 50)
    params = [SamplingParams(seed=seed, top_p=edge, logprobs=0) for edge in edges for seed in seeds]
    samples = subject.samples(logits.expand(len(params), -1), [draw(each, 60) for each in params])
    assert all(math.isfinite(sample.logprob.logprob) for sample in samples)


def test_a_broken_row_reports_nothing_and_ids_without_a_token_count_for_nothing(subject):
    logits = torch.tensor([[0, math.nan, 0], [-math.inf, -math.inf, 0], [0, 0, 9]])
    draws = [draw(SamplingParams(seed=0, top_p=0.9, logprobs=3), 2) for _ in logits]
    *broken, whole = subject.samples(logits, draws, num_tokens=2)
    assert broken == [Sample(-1)] * 2
    assert whole.logprob.top_logprobs == pytest.approx({0: -math.log(2), 1: -math.log(2)})


def test_an_engine_reports_what_transformers_would_sample_from(tiny):
    def double(output_ids, logits):
        return logits * 2

    (prompt,) = random_prompts([9])
    params = SamplingParams(
        max_tokens=6,
        ignore_eos=True,
        seed=3,
        temperature=0.7,
        top_k=8,
        top_p=0.8,
        repetition_penalty=1.3,
        logits_processors=[double],
        logprobs=10,
        prompt_logprobs=2,
    )
    with Engine(tiny(), dtype="float32") as engine:
        raw = reply(engine, prompt, params)
    with Engine(tiny(), dtype="float32", **PROCESSED) as engine:
        processed = reply(engine, prompt, params)
    assert processed.token_ids == raw.token_ids
    assert processed.prompt_logprobs == raw.prompt_logprobs

    ids = prompt + processed.token_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny(), dtype=torch.float32)
    logits = model(torch.tensor([ids])).logits[0].detach()
    for length, entry in enumerate(processed.logprobs, start=len(prompt)):
        expected = processed_by_transformers(logits[length - 1] * 2, params, ids[:length])
        assert_reports(entry, expected, 10, tolerance=1e-3)


def test_an_engines_bits_do_not_depend_on_the_schedule_or_on_drafts(tiny):
    prompts = [[1, 2, 3] * 5, *random_prompts([5, 30])]
    shared = SamplingParams(max_tokens=20, ignore_eos=True, seed=1, logprobs=3)
    params = [
        shared.replace(allowed_token_ids=[1, 2, 3], frequency_penalty=0.1, top_p=0.9),
        shared.replace(top_k=4, temperature=0.5),
        shared.replace(temperature=0, repetition_penalty=1.2),
    ]
    with Engine(tiny(), max_num_seqs=1, **PROCESSED, **PLAIN) as engine:
        expected = replies(engine, prompts, params)
    with Engine(tiny(), max_num_batched_tokens=16, num_speculative_tokens=3, **PROCESSED) as engine:
        assert replies(engine, prompts, params) == expected
        assert engine.stats()["accepted_tokens"]
