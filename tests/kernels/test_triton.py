"""The Triton kernels against their references: in the interpreter, and with `--gpu` on a card."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from helpers import PLAIN, greedy, random_prompts, replies
from microengine import Engine, SamplingParams
from microengine.scheduler.plan import Span
from microengine.scheduler.sequence import Sequence
from microengine.worker.batch_builder import build_batch
from microengine_kernels import Norm, select_backend
from microengine_kernels.cpu.pages import reserve
from microengine_kernels.reference.backend import ReferenceBackend
from microengine_kernels.transfer import HOST

pytest.importorskip("triton")

REFERENCE = ReferenceBackend(HOST)
TOLERANCE = {torch.float32: 3e-5, torch.float16: 6e-3, torch.bfloat16: 5e-2}
ON_CARD = [pytest.param(("cuda:0", dtype), marks=pytest.mark.gpu) for dtype in TOLERANCE]


# The interpreter has no bfloat16 arithmetic.
@pytest.fixture(params=[("cpu", torch.float32), ("cpu", torch.float16), *ON_CARD], ids=str)
def subject(request):
    device, dtype = request.param
    if device == "cpu":
        request.getfixturevalue("interpreted_triton")
    torch.manual_seed(0)
    backend = select_backend(torch.device(device), None)
    assert backend.name == "triton"
    return backend, dtype


def batch_of(spans, block_size, device):
    """Builds a batch from (blocks, start, end, known tokens) spans. Its token i has id i."""
    plan = []
    first_id = 0
    for blocks, start, end, known in spans:
        ids = range(first_id, first_id + end - start)
        first_id = ids.stop
        sequence = Sequence([0] * start + list(ids), end + 1)
        sequence.blocks = blocks
        plan.append(Span(sequence, start, end, known))
    return build_batch(plan, block_size, device)


def assert_close(actual, expected, dtype, **options):
    torch.testing.assert_close(actual, expected, atol=TOLERANCE[dtype], rtol=0, **options)


@pytest.mark.parametrize(("width", "inner"), [(75, 101), (64, 1500)])
def test_add_norm_and_silu_gate(subject, width, inner):
    x = torch.randn(5, width)
    weight = torch.rand(width) + 0.5
    bias = torch.randn(2 * inner)
    gate = torch.randn(inner, width) / width**0.5
    up = torch.randn(inner, width) / width**0.5
    down = torch.randn(width, inner) / inner**0.5

    def run(backend, dtype):
        norm = Norm(weight.to(backend.device), 1e-5)
        first = backend.pack([gate.to(dtype), up.to(dtype)], bias, gated=True)
        second = backend.pack([down.to(dtype)])

        def forward(ops):
            hidden = ops.embed(backend.pack([x]))
            for _ in range(2):
                hidden = ops.linear(ops.linear(hidden, first, norm=norm), second, add_to=hidden)
            return hidden

        return backend.compile(forward)(batch_of([([0], 0, 5, 5)], 16, backend.device)).cpu()

    backend, dtype = subject
    assert_close(run(backend, dtype), run(REFERENCE, torch.float32), dtype)


def attend(backend, cache, qkv, spans, norm=None, **options):
    _, block_size, _, _, head_dim = cache.shape
    frequencies = (100.0 ** -torch.linspace(0, 1, head_dim // 2)).to(backend.device)
    norms = None
    if norm is not None:
        norms = tuple(Norm(weight.to(backend.device), 1e-6) for weight in norm)

    def forward(ops):
        inputs = ops.embed(backend.pack([qkv])).to(qkv.dtype)
        return ops.attention(inputs, ops.rotary(frequencies, 1.1), cache, qk_norm=norms, **options)

    return backend.compile(forward)(batch_of(spans, block_size, backend.device)).cpu().float()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_size", "options"),
    [
        (9, 3, 64, 16, {}),
        (1, 1, 256, 32, {"softcap": 1.5}),
        (7, 1, 80, 6, {"window": 5}),
        (20, 1, 128, 16, {"window": 140, "softcap": 3.0}),
    ],
)
def test_attention_in_every_state_over_a_dirty_cache(
    subject, monkeypatch, heads, kv_heads, head_dim, block_size, options
):
    backend, dtype = subject
    monkeypatch.setattr("microengine_kernels.cuda.attention.MAX_SPLITS", 2)  # fewer than the pieces
    per_sequence = 300 // block_size + 1
    tables = torch.randperm(3 * per_sequence).view(3, -1).tolist()
    shape = 3 * per_sequence, block_size, kv_heads, head_dim, dtype
    ours = backend.new_cache(*shape).fill_(torch.nan)
    theirs = REFERENCE.new_cache(*shape).fill_(torch.nan)

    history = torch.randn(250, 2, kv_heads, head_dim).to(dtype)
    slots = [
        tables[0][at // block_size] * block_size + at % block_size for at in range(len(history))
    ]
    for cache in (ours, theirs):
        cache.flatten(0, 1)[slots] = history.to(cache.device)

    norm = torch.rand(2, head_dim) + 0.5 if options else None
    for spans in (
        [(1, 0, 23, 23), (2, 0, 1, 9)],
        [(0, 250, 268, 290), (2, 1, 3, 9), (1, 23, 24, 24)],
        [(2, 3, 9, 9), (0, 268, 270, 270)],
        [(0, 270, 271, 271), (2, 9, 10, 10)],
        [(2, 10, 11, 11), (0, 271, 277, 272)],
    ):
        spans = [(tables[seq], *rest) for seq, *rest in spans]
        num_tokens = sum(end - start for _, start, end, _ in spans)
        qkv = torch.randn(num_tokens, (heads + 2 * kv_heads) * head_dim).to(dtype)
        expected = attend(REFERENCE, theirs, qkv, spans, norm, **options)
        actual = attend(backend, ours, qkv, spans, norm, **options)
        assert_close(actual, expected, dtype)
    assert_close(ours.cpu(), theirs, dtype, equal_nan=True)


def test_the_references_softcap_is_tanh():
    qkv = torch.zeros(2, 6)
    qkv[1, 0] = 4  # the second query
    qkv[0, 2] = 4  # meets the first key,
    qkv[0, 4] = 1  # whose value is 1
    cache = REFERENCE.new_cache(1, 2, 1, 2, torch.float32)
    score = 1.1**2 * 16 * torch.tensor(1.0).cos() / 2**0.5
    result = attend(REFERENCE, cache, qkv, [([0], 0, 2, 2)], softcap=2.0)
    assert result[1, 0] == pytest.approx((2 * (score / 2).tanh()).sigmoid().item())


def test_offsets_past_2_to_the_31_elements(subject):
    backend, dtype = subject
    shape = 2**31 // (16 * 2 * 64) + 2, 16, 2, 1, 64
    if backend.device == HOST:  # untouched pages take no memory
        cache = reserve(torch.Size(shape).numel() * dtype.itemsize).view(dtype).view(shape)
    else:
        cache = torch.empty(shape, dtype=dtype, device=backend.device)
    small = REFERENCE.new_cache(2, 16, 1, 64, dtype)
    qkv = torch.randn(20, 3 * 64).to(dtype)

    actual = attend(backend, cache, qkv, [([shape[0] - 1, shape[0] - 2], 0, 20, 20)])
    expected = attend(REFERENCE, small, qkv, [([1, 0], 0, 20, 20)])
    assert_close(actual, expected, dtype)
    assert_close(cache[-1].cpu(), small[1], dtype)


@pytest.mark.parametrize("family", ["odd_sizes", "qwen3"])
def test_a_tiny_model_generates_the_cpus_tokens(tiny, request, monkeypatch, family):
    prompts = [[1, 2, 3] * 4, *random_prompts([5])]
    params = [
        greedy(5, allowed_token_ids=[1, 2, 3]),
        SamplingParams(max_tokens=5, seed=1, top_p=0.9, frequency_penalty=1),
    ]
    expected = replies(Engine(tiny(family), dtype="float32", **PLAIN), prompts, params)
    request.getfixturevalue("interpreted_triton")
    monkeypatch.setattr("microengine_kernels.cuda.attention.MAX_SPLITS", 2)
    options = {"dtype": "float32", "max_num_batched_tokens": 8, "num_speculative_tokens": 2}
    with Engine(tiny(family), **options) as engine:
        assert engine._core.worker.model.backend.name == "triton"
        assert replies(engine, prompts, params) == expected
        assert engine.stats()["steps"]["SPEC_DECODE"]


@pytest.mark.parametrize(("capability", "shared_memory"), [(80, 99 * 1024), (90, 227 * 1024)])
def test_the_kernels_compile_once_for_real_cards(tmp_path, capability, shared_memory):
    """Consumer cards of the sm_80 family have 99 KiB."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).parents[1] / "support/triton_compilation.py"
    command = [sys.executable, script, str(capability)]
    run = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)
    assert len(report["at first"]) == 7
    assert report["at other sizes"] == report["at first"]
    assert 0 < report["shared memory"] <= shared_memory
