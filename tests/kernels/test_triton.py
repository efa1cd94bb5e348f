"""The Triton kernels against their references: in the interpreter, and with `--gpu` on a GPU."""

import dataclasses

import pytest
import torch

from helpers import PLAIN, greedy, random_prompts, replies
from microengine import Engine, SamplingParams
from microengine_kernels import Norm, select_backend
from microengine_kernels.formats import Int8Weight
from triton_cases import REFERENCE, assert_close, batch_of

pytest.importorskip("triton")


MLP_ROUNDINGS = 4
MLP_SIZES = [(75, 101), (64, 1500)]


def two_mlps(backend, dtype, width, inner):
    """Returns the residual stream after two passes through one seeded MLP."""
    torch.manual_seed(0)
    x = torch.randn(5, width)
    norm = Norm((torch.rand(width) + 0.5).to(backend.device), 1e-5)
    bias = torch.randn(2 * inner)
    gate = torch.randn(inner, width) / width**0.5
    up = torch.randn(inner, width) / width**0.5
    down = torch.randn(width, inner) / inner**0.5
    first = backend.pack([gate.to(dtype), up.to(dtype)], bias, gated=True)
    second = backend.pack([down.to(dtype)])

    def forward(ops):
        hidden = ops.embed(backend.pack([x]))
        for _ in range(2):
            hidden = ops.linear(ops.linear(hidden, first, norm=norm), second, add_to=hidden)
        return hidden

    return backend.compile(forward)(batch_of([([0], 0, 5, 5)], 16, backend.device)).cpu()


@pytest.mark.grid
@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize(("width", "inner"), MLP_SIZES)
def test_add_norm_and_silu_gate(subject, width, inner, exact):
    backend, dtype = subject
    backend = select_backend(backend.device, None, exact)
    expected = two_mlps(REFERENCE, torch.float32, width, inner)
    assert_close(two_mlps(backend, dtype, width, inner), expected, dtype, MLP_ROUNDINGS)


@pytest.mark.parametrize(("width", "inner"), MLP_SIZES)
def test_that_tolerance_is_twice_what_torch_needs_in_bfloat16(width, inner):
    """The interpreter has no bfloat16, so this shows that a right kernel will pass on a GPU."""
    expected = two_mlps(REFERENCE, torch.float32, width, inner)
    actual = two_mlps(REFERENCE, torch.bfloat16, width, inner)
    assert_close(actual, expected, torch.bfloat16, MLP_ROUNDINGS / 2)


@pytest.mark.parametrize("quantized", [False, True])
def test_the_embedding_takes_scales_and_media(subject, quantized):
    backend, dtype = subject
    table = torch.randn(5, 1030).to(dtype)
    weight = Int8Weight.quantize(table) if quantized else table
    media = torch.randn(2, 1030)

    def run(backend):
        batch = dataclasses.replace(
            batch_of([([0], 0, 5, 5)], 16, backend.device),
            token_ids=torch.tensor([4, 0, 0, 2, 4], dtype=torch.int32, device=backend.device),
            media_rows=torch.tensor([1, 4], dtype=torch.int32, device=backend.device),
            media=media.to(backend.device),
        )
        table = backend.pack([weight])
        return backend.compile(lambda ops: ops.place_media(ops.embed(table), 0))(batch).cpu()

    assert torch.equal(run(backend), run(REFERENCE))


def test_the_rotary_table_holds_at_far_positions(subject):
    frequencies = 1e6 ** -torch.linspace(0, 1, 40)

    def run(backend):
        batch = batch_of([([0], 0, 2, 2), ([0], 131_070, 131_072, 131_072)], 2**17, backend.device)
        on_device = frequencies.to(backend.device)
        return backend.compile(lambda ops: ops.rotary(on_device, 1.2))(batch).cpu()

    assert_close(run(subject[0]), run(REFERENCE), torch.float32)


def test_a_tensor_is_copied_only_if_it_is_not_aligned():
    from microengine_kernels.cuda.chain import ALIGNMENT, aligned

    whole = torch.arange(36.0).view(6, 6)
    assert aligned(whole) is whole
    for odd in (whole[1:], whole.T):
        copy = aligned(odd)
        assert torch.equal(copy, odd)
        assert copy.is_contiguous()
        assert copy.data_ptr() % ALIGNMENT == 0


@pytest.mark.slow
@pytest.mark.parametrize("family", ["odd_sizes", "qwen3"])
def test_a_tiny_model_generates_the_cpus_tokens(tiny, request, family):
    prompts = [[1, 2, 3] * 4, *random_prompts([5])]
    params = [
        greedy(5, allowed_token_ids=[1, 2, 3]),
        SamplingParams(max_tokens=5, seed=1, top_p=0.9, frequency_penalty=1),
    ]
    expected = replies(Engine(tiny(family), dtype="float32", **PLAIN), prompts, params)
    request.getfixturevalue("interpreted_engine")
    options = {"dtype": "float32", "max_num_batched_tokens": 8, "num_speculative_tokens": 2}
    with Engine(tiny(family), max_num_seqs=2, **options) as engine:
        assert engine.internals.core.runner.model.backend.name == "triton"
        assert replies(engine, prompts, params) == expected
        assert engine.stats()["steps"]["SPEC_DECODE"]
