"""Weights as int8: the rounding, the C++ kernels, and whole models on every backend."""

import pytest
import torch

from batches import rows
from helpers import ALL_KERNELS, INSTRUCTION_SETS, greedy, random_prompts
from microengine import Engine
from microengine_kernels import CpuKernels, Norm, select_backend
from microengine_kernels.formats import Int8Weight
from microengine_kernels.reference.backend import ReferenceBackend
from microengine_kernels.transfer import HOST
from schedules import assert_equal_under_every_schedule, mixed_params


def test_each_weight_is_within_half_a_step():
    weight = torch.randn(2100, 33, generator=torch.Generator().manual_seed(0)).bfloat16()
    weight[7] = 0
    rounded = Int8Weight.quantize(weight)
    values, scales = rounded.values, rounded.scales
    error = (Int8Weight(values, scales, torch.float32).dequantize() - weight).abs()
    assert (error <= scales[:, None] * 0.5001).all()
    assert values.abs().amax(1).tolist() == [127] * 7 + [0] + [127] * 2092


@pytest.mark.parametrize("kernels", INSTRUCTION_SETS)
@pytest.mark.parametrize(
    ("count", "inputs", "outputs"), [(1, 1, 1), (2, 33, 17), (29, 75, 101), (150, 2100, 40)]
)
@pytest.mark.parametrize("gated", [False, True])
def test_linear_matches_the_dequantising_reference(kernels, count, inputs, outputs, gated):
    torch.manual_seed(0)
    num_parts = 2 if gated else 1
    x = torch.randn(count, inputs)
    bias = torch.randn(outputs * num_parts)
    norm = Norm(torch.rand(inputs) + 0.5, 1e-5)
    parts = [torch.randn(outputs, inputs) / inputs**0.5 for _ in range(num_parts)]

    def run(backend):
        table = backend.pack([Int8Weight.quantize(x)])
        matrix = backend.pack([Int8Weight.quantize(part) for part in parts], bias, gated=gated)
        forward = backend.compile(lambda ops: ops.linear(ops.embed(table), matrix, norm=norm))
        return forward(rows(count))

    ours = select_backend(HOST, CpuKernels(kernels, 2))
    theirs = ReferenceBackend(HOST)
    torch.testing.assert_close(run(ours), run(theirs), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("kernels", INSTRUCTION_SETS)
def test_sums_cannot_overflow_and_nan_stays_in_its_row(kernels):
    backend = select_backend(HOST, CpuKernels(kernels, 2))
    x = torch.tensor([[3.0], [-1e30], [0], [torch.nan]]).repeat(1, 30_000)
    result = backend.multiply(x, backend.pack([Int8Weight.quantize(torch.ones(1, 30_000))]))
    torch.testing.assert_close(result, x[:, :1] * 30_000, atol=0, rtol=2e-3, equal_nan=True)


@pytest.mark.grid
@pytest.mark.parametrize("kernels", INSTRUCTION_SETS)
def test_scheduling_changes_nothing(tiny, kernels):
    prompts = random_prompts([240, 5, 1, 17, 30, 16, 300, 33])
    fixed = {"cpu_kernels": kernels, "quantization": "int8"}
    model = tiny("odd_sizes", torch.bfloat16)
    assert_equal_under_every_schedule(
        model, prompts, mixed_params(8, 50), 23, lambda turn: [1 + turn % 2], **fixed
    )


@pytest.mark.grid
@pytest.mark.parametrize("kernels", [ALL_KERNELS[0], "reference", "triton"])
@pytest.mark.parametrize("name", ["native", "gpt2", "qwen3_moe"])
def test_every_path_and_backend_stays_near_the_unquantised_model(
    request, tiny, family, name, kernels
):
    model = tiny("qwen2") if name == "native" else family(name)

    def logprobs(**options):
        engine = Engine(model, dtype="float32", **options)
        (result,) = engine.generate(random_prompts([30]), greedy(1, prompt_logprobs=0))
        return torch.tensor([entry.logprob for entry in result.prompt_logprobs[1:]])

    exact = logprobs()
    if kernels == "triton":
        request.getfixturevalue("interpreted_engine")
    quantised = logprobs(quantization="int8", cpu_kernels=kernels.replace("triton", "auto"))
    assert 1e-3 < (quantised - exact).abs().median() < 0.05
