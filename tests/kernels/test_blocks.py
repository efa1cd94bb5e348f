"""Matrices that are quantised in blocks: the kernels against decoded weights, and int4 rounding."""

import math

import pytest
import torch

from batches import rows
from block_cases import BYTE_FORMATS, FORMATS, random_blocks
from helpers import ALL_KERNELS, INSTRUCTION_SETS, greedy, random_prompts
from microengine import Engine
from microengine_kernels import CpuKernels, Norm, select_backend
from microengine_kernels.blocks import BlockWeight
from microengine_kernels.reference.backend import ReferenceBackend
from microengine_kernels.rounding import quantize_int4
from microengine_kernels.transfer import HOST
from triton_cases import assert_close, batch_of

WITH_EITHER_INPUTS = [(name, False) for name in FORMATS] + [(name, True) for name in BYTE_FORMATS]


def cpu_backend(kernels):
    torch.manual_seed(0)
    return select_backend(HOST, None if kernels == "reference" else CpuKernels(kernels, 3))


def run_layer(backend, table, parts, bias, gated, batch):
    packed = backend.pack([table])
    matrix = backend.pack(parts, bias, gated=gated)
    norm = Norm(torch.ones(table.shape[1], device=backend.device), 1e-5)
    forward = backend.compile(lambda ops: ops.linear(ops.embed(packed), matrix, norm=norm))
    return forward(batch).to(HOST, torch.float32, copy=True)


def run_decoded(table, parts, bias, gated):
    dense = [each.dequantize() if isinstance(each, BlockWeight) else each for each in parts]
    batch = rows(table.shape[0])
    return run_layer(ReferenceBackend(HOST), table.dequantize(), dense, bias, gated, batch)


@pytest.mark.grid
@pytest.mark.parametrize("kernels", ALL_KERNELS)
@pytest.mark.parametrize("name", FORMATS)
def test_embedding_and_linear_match_the_decoded_weights(kernels, name):
    backend = cpu_backend(kernels)
    for count, inputs, outputs in [
        (1, 16, 1),
        (2, 75, 17),
        (4, 544, 70),
        (29, 300, 101),
        (150, 2080, 40),
    ]:
        for gated in (False, True):
            table = random_blocks(name, count, inputs)
            parts = [random_blocks(name, outputs, inputs) for _ in range(2)]
            layer = table, parts, torch.randn(2 * outputs), gated
            actual = run_layer(backend, *layer, rows(count))
            torch.testing.assert_close(actual, run_decoded(*layer), atol=5e-3, rtol=1e-3)


@pytest.mark.grid
@pytest.mark.parametrize("name", FORMATS)
def test_the_triton_kernels_match_the_decoded_weights(subject, name):
    backend, dtype = subject
    for count, inputs, outputs, gated in [(1, 75, 17, True), (20, 288, 40, False)]:
        table = random_blocks(name, count, inputs, dtype)
        parts = [random_blocks(name, outputs, inputs, dtype) for _ in range(2)]
        layer = table, parts, torch.randn(2 * outputs), gated
        batch = batch_of([([0, 1], 0, count, count)], 16, backend.device)
        assert_close(run_layer(backend, *layer, batch), run_decoded(*layer), dtype)


@pytest.mark.parametrize("kernels", [ALL_KERNELS[0], "reference", "triton"])
@pytest.mark.parametrize("gated", [False, True])
def test_the_parts_of_a_matrix_may_differ_in_format(request, kernels, gated):
    if kernels == "triton":
        request.getfixturevalue("interpreted_triton")
    backend = cpu_backend(kernels.replace("triton", "reference"))
    table = random_blocks("Q8_0", 3, 96)
    for names in [("Q4_K", "Q6_K"), ("Q5_0", "AWQ"), ("MXFP4", "Q4_0"), ("Q4_1", None)]:
        parts = [
            random_blocks(name, 21, 96) if name else torch.randn(21, 96) / 10 for name in names
        ]
        layer = table, parts, torch.randn(42), gated
        actual = run_layer(backend, *layer, rows(3))
        torch.testing.assert_close(actual, run_decoded(*layer), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("kernels", INSTRUCTION_SETS)
@pytest.mark.parametrize("name", BYTE_FORMATS)
def test_byte_inputs_are_the_nearest_127ths_of_their_spans_peak(kernels, name):
    backend = cpu_backend(kernels)
    for count, inputs, outputs in [(1, 32, 1), (5, 75, 17), (110, 1056, 70)]:
        weight = random_blocks(name, outputs, inputs, byte_inputs=True)
        whole = torch.randint(-127, 128, (count, inputs)).float()
        span = math.gcd(weight.format.block, 256)
        whole[:, ::span] = 127
        steps = torch.randn(count, inputs // span + 1).repeat_interleave(span, 1)[:, :inputs]
        errors = (torch.rand(count, inputs) - 0.5) * 0.9 * (whole.abs() < 127)
        actual = backend.multiply((whole + errors) * steps / 127, backend.pack([weight]))
        expected = whole * steps / 127 @ weight.dequantize().T
        torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("kernels", INSTRUCTION_SETS)
@pytest.mark.parametrize(("name", "byte_inputs"), WITH_EITHER_INPUTS)
def test_a_row_has_the_same_bits_in_any_company(kernels, name, byte_inputs):
    backend = cpu_backend(kernels)
    matrix = backend.pack([random_blocks(name, 50, 1056, byte_inputs=byte_inputs)])
    x = torch.randn(70, 1056) * torch.randn(1056).mul(2).exp()
    whole = backend.multiply(x, matrix)
    for size in (1, 2, 3, 4, 5, 13):
        assert torch.equal(
            torch.cat([backend.multiply(few, matrix) for few in x.split(size)]), whole
        )


@pytest.mark.parametrize("kernels", INSTRUCTION_SETS)
@pytest.mark.parametrize(("name", "byte_inputs"), WITH_EITHER_INPUTS)
def test_sums_cannot_overflow_and_nan_stays_in_its_row(kernels, name, byte_inputs):
    backend = cpu_backend(kernels)
    weight = random_blocks(name, 2, 8192, byte_inputs=byte_inputs)
    weight.codes[0] = (
        0 if weight.format.offset else 7 if "FP" in name else 2**weight.format.codes.bits - 1
    )
    weight.codes[1] = 2**weight.format.codes.bits - 2
    for factors in weight.scales:
        if factors is not None:
            factors.fill_(-128 if factors.dtype == torch.int8 else 1)
    x = torch.tensor([[3.0], [-1e20], [0], [torch.nan]]).repeat(1, 8192)
    expected = x @ weight.dequantize().T
    for copies in (1, 9):
        actual = backend.multiply(x.repeat(copies, 1), backend.pack([weight]))[:4]
        torch.testing.assert_close(actual, expected, atol=0, rtol=2e-3, equal_nan=True)


@pytest.mark.parametrize(("name", "byte_inputs"), WITH_EITHER_INPUTS)
def test_every_instruction_set_gives_the_portable_bits(name, byte_inputs):
    torch.manual_seed(0)
    weight = random_blocks(name, 50, 1056, byte_inputs=byte_inputs)
    x = torch.randn(20, 1056) * torch.randn(1056).mul(2).exp()
    backends = map(cpu_backend, INSTRUCTION_SETS)
    *others, portable = (backend.multiply(x, backend.pack([weight])) for backend in backends)
    assert all(torch.equal(each, portable) for each in others)


@pytest.mark.parametrize("name", FORMATS)
def test_cutting_a_matrix_changes_no_weight(name):
    weight = random_blocks(name, 5, 768)
    shuffled = torch.arange(768).view(-1, 128).flip(0).flatten()
    for columns in (slice(0, 100), slice(384, None), slice(48, 96), slice(8, 40), shuffled):
        cut = weight.rows(slice(1, 4)).columns(columns)
        is_decoded = isinstance(columns, slice) and columns.start == 8
        assert isinstance(cut, torch.Tensor) == is_decoded
        assert torch.equal(
            cut if is_decoded else cut.dequantize(), weight.dequantize()[1:4, columns]
        )


def test_int4_errs_less_than_steps_across_each_groups_range():
    weight = torch.randn(300, 550, generator=torch.Generator().manual_seed(0)).bfloat16()
    weight[7] = 0
    weight[8] = 3
    rounded = quantize_int4(weight)
    errors = rounded.dequantize() - weight
    groups = weight[:, :544].float().unflatten(1, (-1, 32))
    steps = (groups.amax(-1) - groups.amin(-1)) / 15
    assert errors.square().mean() < steps.square().mean() / 12
    assert errors[7:9].abs().max() < 1e-5 and rounded.nbytes * 8 / weight.numel() < 5


@pytest.mark.parametrize("name", ["granite4", "granitemoe", "smollm3", "qwen3_moe"])
def test_only_families_with_outliers_give_their_gates_fine_inputs(family, monkeypatch, name):
    backend = type(cpu_backend(INSTRUCTION_SETS[0]))
    pack, pack_stack = backend.pack, backend.pack_stack
    gates = []

    def note_matrix(self, weights, bias=None, *, gated=False):
        gates.extend(weights if gated else [])
        return pack(self, weights, bias, gated=gated)

    def note_stack(self, projections, *, gated=False):
        projections = list(projections)
        gates.extend(projections[0].weights if gated else [])
        return pack_stack(self, projections, gated=gated)

    monkeypatch.setattr(backend, "pack", note_matrix)
    monkeypatch.setattr(backend, "pack_stack", note_stack)
    Engine(family(name), device="cpu", dtype="bfloat16", quantization="int4").close()
    assert {weight.format.byte_inputs for weight in gates} == {name == "qwen3_moe"}


@pytest.mark.parametrize("kernels", [ALL_KERNELS[0], "reference"])
@pytest.mark.parametrize("name", ["native", "gpt2", "qwen3_moe"])
def test_int4_stays_near_the_unquantised_model_on_every_path(tiny, family, name, kernels):
    model = tiny("qwen2") if name == "native" else family(name)

    def logprobs(**options):
        engine = Engine(model, dtype="float32", **options)
        (result,) = engine.generate(random_prompts([30]), greedy(1, prompt_logprobs=0))
        return torch.tensor([entry.logprob for entry in result.prompt_logprobs[1:]])

    quantised = logprobs(quantization="int4", cpu_kernels=kernels)
    assert 0.03 < (quantised - logprobs()).abs().median() < 0.25
