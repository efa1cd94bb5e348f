"""Experts, DeltaNet and latent attention, in C++ and Triton, against their references."""

import dataclasses

import pytest
import torch

from helpers import INSTRUCTION_SETS
from microengine_kernels import CpuKernels, Norm, select_backend
from microengine_kernels.formats import Int8Weight
from microengine_kernels.interface import Projection
from microengine_kernels.reference.backend import ReferenceBackend
from microengine_kernels.settings import GELU, SILU, DeltaNet, Gate, Routing
from microengine_kernels.transfer import HOST
from triton_cases import REFERENCE, assert_close, batch_of

# Each is the (blocks, start, end, known tokens) of some sequences. The first one's drafts partly
# stand, then all stand, and then all fall.
STEPS = [
    [([3, 0, 5, 1], 0, 2, 30), ([2, 4], 0, 1, 1)],
    [([3, 0, 5, 1], 2, 30, 30), ([2, 4], 1, 18, 2)],
    [([3, 0, 5, 1], 30, 35, 31), ([2, 4], 18, 19, 19)],
    [([3, 0, 5, 1], 33, 36, 34)],
    [([3, 0, 5, 1], 36, 39, 37), ([2, 4], 0, 3, 3)],
    [([3, 0, 5, 1], 37, 38, 38), ([2, 4], 3, 4, 4)],
]


@pytest.fixture(params=[*INSTRUCTION_SETS, "triton", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    torch.manual_seed(0)
    if request.param in INSTRUCTION_SETS:
        return select_backend(HOST, CpuKernels(request.param, 3))
    if request.param == "triton":
        request.getfixturevalue("interpreted_triton")
        return select_backend(HOST, None)
    return select_backend(torch.device("cuda:0"), None)


def given(ops, backend, rows):
    return ops.embed(backend.pack([rows]))


def run(backend, forward, spans):
    batch = batch_of(spans, 16, backend.device)
    return backend.compile(forward)(batch).to(HOST, torch.float32, copy=True)


def one_prompt(length):
    return [([0] * (length // 16 + 1), 0, length, length)]


def random_matrix(outputs, inputs):
    return torch.randn(outputs, inputs) / inputs**0.5


@pytest.mark.grid
@pytest.mark.parametrize(
    ("tokens", "count", "routing", "gate", "quantized"),
    [
        (1, 3, {"top_k": 3}, SILU, False),
        (7, 20, {"top_k": 5, "normalize": False}, GELU, True),
        (9, 12, {"top_k": 3, "sigmoid": True, "num_groups": 4, "top_groups": 2}, SILU, False),
        (130, 2, {"top_k": 1}, Gate(slope=1.702, limit=0.5, offset=1.0), False),
    ],
)
def test_experts(backend, tokens, count, routing, gate, quantized):
    width = 1100 if tokens > 100 and backend.name != "triton" else 45  # several blocks of rows
    convert = Int8Weight.quantize if quantized else torch.clone
    x = torch.randn(tokens, width)
    logits = torch.randn(tokens, count)
    weight = torch.rand(width) + 0.5
    scales = torch.rand(count) + 0.5
    choice_bias = torch.randn(count) / 10
    halves = [[convert(random_matrix(19, width)) for _ in range(2)] for _ in range(count)]
    gate_up = [Projection(each, torch.randn(38)) for each in halves]
    down = [Projection([convert(random_matrix(width, 19))], torch.randn(width)) for _ in halves]

    def result(backend):
        device = backend.device
        tensors = {"scales": scales.to(device), "choice_bias": choice_bias.to(device)}
        settings = Routing(**{"sigmoid": False, "normalize": True} | routing | tensors)
        stacks = backend.pack_stack(gate_up, gated=True), backend.pack_stack(down)
        norm = Norm(weight.to(device), 1e-6)

        def forward(ops):
            hidden = given(ops, backend, x)
            for _ in range(2):  # the second finds the lists of choices as the first left them
                scores = given(ops, backend, logits)
                hidden = ops.experts(
                    hidden, scores, settings, *stacks, norm=norm, add_to=hidden, gate=gate
                )
            return hidden

        return run(backend, forward, one_prompt(tokens))

    assert_close(result(backend), result(REFERENCE), torch.float16 if quantized else torch.float32)


def test_only_the_chosen_experts_are_read_and_a_nan_stays_in_its_row(backend):
    x = torch.randn(3, 8)
    logits = torch.tensor([[0.0, 9, -9, 1], [torch.nan] * 4, [5, 5, 5, 0]])
    weights = [torch.full((8, 8), torch.nan if expert == 2 else 0.1) for expert in range(4)]
    ones = torch.ones(8, device=backend.device)
    routing = Routing(2, sigmoid=False, normalize=True, scales=ones[:4], choice_bias=ones[:4])
    gate_up = backend.pack_stack((Projection([each, each]) for each in weights), gated=True)
    down = backend.pack_stack(Projection([each]) for each in weights)

    def forward(ops):
        inputs = given(ops, backend, x), given(ops, backend, logits)
        return ops.experts(*inputs, routing, gate_up, down, norm=Norm(ones, 1e-6))

    assert run(backend, forward, one_prompt(3)).isfinite().all(1).tolist() == [True, False, True]


@pytest.mark.parametrize(("heads", "inputs", "outputs"), [(1, 5, 70), (5, 24, 12)])
def test_a_matrix_for_each_head(backend, heads, inputs, outputs):
    x = torch.randn(21, heads * inputs)
    matrices = [random_matrix(outputs, inputs) for _ in range(heads)]
    stack = backend.pack_stack(Projection([matrix]) for matrix in matrices)
    actual = run(
        backend, lambda ops: ops.linear_by_head(given(ops, backend, x), stack), one_prompt(21)
    )
    assert_close(actual, x @ torch.block_diag(*matrices).T, torch.float32)


@pytest.mark.grid
@pytest.mark.parametrize(("key_dim", "value_dim", "taps"), [(19, 37, 4), (16, 8, 1)])
def test_delta_net_over_dirty_states_with_drafts(backend, key_dim, value_dim, taps):
    tensors = [torch.randn(taps, 2 * key_dim + 2 * value_dim), torch.rand(2) / 4, torch.randn(2)]
    weight = torch.rand(value_dim) + 0.5

    def results(backend):
        device = backend.device
        small = [tensor.to(device) for tensor in tensors]
        layer = DeltaNet(1, 2, key_dim, value_dim, *small, Norm(weight.to(device), 1e-6))
        states = torch.full((4, layer.state_size), torch.nan, device=device)
        torch.manual_seed(1)
        table = backend.pack([torch.randn(45, layer.prepared_width + layer.value_width)])
        forward = backend.compile(lambda ops: ops.delta_net(ops.embed(table), layer, states))
        for spans in STEPS:
            batch = batch_of(spans, 16, device)
            slots = torch.tensor([2, 0][: len(spans)], dtype=torch.int32, device=device)
            attention = dataclasses.replace(batch.attention, state_slots=slots)
            yield forward(dataclasses.replace(batch, attention=attention)).to(HOST, copy=True)

    expected = torch.cat(list(results(ReferenceBackend(HOST))))
    assert expected.isfinite().all()
    assert_close(torch.cat(list(results(backend))), expected, torch.float32, roundings=200)


@pytest.mark.grid
@pytest.mark.parametrize(
    ("heads", "rank", "rope_dim", "dtype"), [(3, 21, 6, torch.float32), (35, 32, 16, torch.float16)]
)
def test_latent_attention_over_a_dirty_cache(backend, heads, rank, rope_dim, dtype):
    queries = torch.randn(45, heads * (rank + rope_dim))
    latents = torch.randn(45, rank + rope_dim)
    weight = torch.rand(rank) + 0.5

    def results(backend):
        device = backend.device
        cache = torch.full((6, 16, rank + rope_dim), torch.nan, dtype=dtype, device=device)
        frequencies = torch.linspace(1, 0.01, rope_dim // 2, device=device)
        norm = Norm(weight.to(device), 1e-6)

        def forward(ops):
            inputs = given(ops, backend, queries), given(ops, backend, latents)
            return ops.latent_attention(*inputs, ops.rotary(frequencies, 1.1), cache, norm, 0.2)

        return torch.cat([run(backend, forward, spans) for spans in STEPS[:3]])

    assert_close(results(backend), results(REFERENCE), dtype)


def test_the_pointwise_ops(backend):
    x = torch.randn(3, 1030) * 5
    gates = torch.randn(3, 1030) * 20
    weight = torch.rand(1030) + 0.5

    def forward(ops):
        norm = Norm(weight.to(backend.device), 1e-6)
        total = ops.norm(given(ops, backend, gates), norm, add_to=given(ops, backend, x))
        total = ops.sigmoid_gate(
            ops.soft_cap(ops.scale(total, 1.5), 4.0), given(ops, backend, gates)
        )
        return ops.sigmoid_gate(total, given(ops, backend, x[:, :1].contiguous()))

    total = x + torch.nn.functional.rms_norm(gates, [1030], weight, 1e-6)
    expected = 4 * (1.5 * total / 4).tanh() * gates.sigmoid() * x[:, :1].sigmoid()
    assert_close(run(backend, forward, one_prompt(3)), expected, torch.float32)


def test_each_frequency_follows_its_axis(backend):
    positions = torch.rand(3, 5) * 100
    axes = torch.tensor([0, 2, 1, 1, 0], dtype=torch.int32)
    frequencies = torch.rand(5)
    device = backend.device
    batch = batch_of(one_prompt(5), 16, device)
    batch = dataclasses.replace(batch, rope_positions=positions.to(device))
    forward = backend.compile(lambda ops: ops.rotary(frequencies.to(device), 1.0, axes.to(device)))
    angles = positions[axes].T * frequencies
    assert_close(forward(batch).cpu(), torch.cat([angles.cos(), angles.sin()], 1), torch.float32)
