"""Triton's attention against its reference: in the interpreter, and with `--gpu` on a card."""

import pytest
import torch

from microengine_kernels import Norm
from microengine_kernels.cpu.pages import reserve
from microengine_kernels.transfer import HOST
from triton_cases import REFERENCE, assert_close, batch_of

pytest.importorskip("triton")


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
    assert_close(ours.cpu(), theirs, dtype)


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
