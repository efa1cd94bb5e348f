"""Each C++ op against its torch reference, on every instruction set that this CPU runs."""

import os
import platform
from pathlib import Path

import pytest
import torch

from batches import batch_of, rows
from helpers import INSTRUCTION_SETS
from microengine_kernels import CpuKernels, Norm, select_backend
from microengine_kernels.settings import GELU, SILU, Gate, HeadNorms, QueryScaling, Scoring

CPU = torch.device("cpu")
REFERENCE = select_backend(CPU, None)


GATES = {"SiLU": SILU, "GELU": GELU, "clamped": Gate(slope=1.702, limit=1.5, offset=1.0)}


@pytest.fixture(params=INSTRUCTION_SETS)
def backend(request):
    torch.manual_seed(0)
    return select_backend(CPU, CpuKernels(request.param, 2))


def test_the_extension_is_built_for_every_set_that_the_cpu_has():
    assert INSTRUCTION_SETS[-1:] == ["portable"]
    if platform.system() == "Linux" and platform.machine() == "x86_64":
        flags = set(Path("/proc/cpuinfo").read_text().split())
        assert ("avx2" in INSTRUCTION_SETS) == ("avx2" in flags)
        assert ("avx512_vnni" in INSTRUCTION_SETS) == ("avx512_vnni" in flags)
        assert ("avx_vnni" in INSTRUCTION_SETS) <= ("avx_vnni" in flags)  # it needs a new compiler
        assert ("avx512" in INSTRUCTION_SETS) == ("avx512vl" in flags)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("count", "inputs", "outputs"),
    [(1, 1, 1), (2, 33, 17), (13, 64, 96), (29, 75, 101), (150, 2100, 40)],
)
@pytest.mark.parametrize("fused", ["nothing", "norm and bias", "residual", *GATES])
def test_linear(backend, dtype, count, inputs, outputs, fused):
    x = torch.randn(count, inputs)
    residual = torch.randn(count, outputs)
    num_parts = 2 if fused in GATES else 1
    parts = [(torch.randn(outputs, inputs) / inputs**0.5).to(dtype) for _ in range(num_parts)]
    bias = None if fused == "nothing" else torch.randn(outputs * len(parts))
    norm = Norm(torch.rand(inputs) + 0.5, 1e-5) if fused == "norm and bias" else None

    def run(backend, parts):
        matrix = backend.pack(parts, bias, gated=fused in GATES)

        def forward(ops):
            add_to = ops.embed(backend.pack([residual])) if fused == "residual" else None
            inputs = ops.embed(backend.pack([x]))
            return ops.linear(inputs, matrix, norm=norm, add_to=add_to, gate=GATES.get(fused, SILU))

        return backend.compile(forward)(rows(count))

    tolerance = 5e-3 if dtype == torch.bfloat16 else 2e-5  # which is multiplied as 16-bit integers
    expected = run(REFERENCE, [part.float() for part in parts])
    torch.testing.assert_close(run(backend, parts), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("inputs", [1, 7, 576, 30000])
def test_the_largest_sums_do_not_overflow(backend, inputs):
    """Each row lies along its channel, at lengths that sweep a power of two."""
    shapes = torch.cat([torch.ones(40, inputs), -torch.rand(40, inputs), torch.zeros(1, inputs)])
    x = (shapes * torch.linspace(1, 4, 81)[:, None]).bfloat16()
    table = backend.pack([x.float()])
    matrix = backend.pack([x])
    sums = backend.compile(lambda ops: ops.linear(ops.embed(table), matrix))(rows(81))
    torch.testing.assert_close(sums, x.float() @ x.float().T, atol=0, rtol=1e-2)


@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
def test_a_broken_weight_or_input_shows_in_its_own_outputs(backend, broken):
    x = torch.ones(3, 40)
    weight = torch.ones(3, 40, dtype=torch.bfloat16)
    x[1, 5] = broken
    weight[2, 7] = broken
    table = backend.pack([x])
    matrix = backend.pack([weight])
    sums = backend.compile(lambda ops: ops.linear(ops.embed(table), matrix))(rows(3))
    assert torch.equal(sums.isfinite(), (x @ weight.float().T).isfinite())


def embedded(backend, table):
    return backend.compile(lambda ops: ops.embed(backend.pack([table])))(rows(len(table)))


def test_every_float16_value_widens_exactly(backend):
    table = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16).view(256, 256)
    torch.testing.assert_close(
        embedded(backend, table), table.float(), atol=0, rtol=0, equal_nan=True
    )


def test_a_bfloat16_weight_moves_only_if_it_is_tiny_beside_its_channel(backend):
    table = (torch.randn(50, 576) * torch.logspace(-12, 12, 50)[:, None]).bfloat16()
    lengths = table.float().norm(dim=1, keepdim=True)
    errors = (embedded(backend, table) - table).abs() / lengths
    assert errors.max() <= 1.001 * 2**-15
    assert errors[table.abs() > lengths * 2**-6].max() == 0


def attend(backend, cache, qkv, batch, head_dim, **options):
    frequencies = 100.0 ** -torch.linspace(0, 1, head_dim // 2)
    table = backend.pack([qkv])

    def forward(ops):
        return ops.attention(ops.embed(table), ops.rotary(frequencies, 1.1), cache, **options)

    return backend.compile(forward)(batch)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_size", "window"),
    [
        (9, 3, 64, 16, None),
        (3, 1, 22, 16, None),
        (2, 2, 2, 2, None),
        (7, 1, 18, 6, 5),
        (13, 1, 80, 48, 270),
        (4, 2, 512, 16, None),
    ],
)
def test_attention_over_scattered_blocks_of_a_dirty_cache(
    backend, dtype, heads, kv_heads, head_dim, block_size, window
):
    per_sequence = 600 // block_size + 1
    tables = torch.randperm(3 * per_sequence).view(3, -1).tolist()
    shape = 3 * per_sequence, block_size, kv_heads, head_dim
    ours = backend.new_cache(*shape, dtype)
    theirs = REFERENCE.new_cache(*shape, torch.float32)
    ours.memory.view(torch.float32).fill_(torch.nan)
    theirs.fill_(torch.nan)
    options = {}
    if window:
        norms = [Norm(torch.rand(head_dim) + 0.5, 1e-6) for _ in range(2)]
        scoring = Scoring(window, scale=0.1, softcap=2.0, sinks=torch.randn(heads))
        options = {"scoring": scoring, "norms": HeadNorms(*norms, values=True)}
    elif head_dim == 22:
        norms = [Norm(torch.rand(count * head_dim) + 0.5, 1e-6) for count in (heads, kv_heads)]
        scoring = Scoring(scale=0.08, query_scaling=QueryScaling(beta=0.2, period=100))
        options = {"scoring": scoring, "norms": HeadNorms(*norms, across_heads=True)}
    tolerance = {torch.float32: 2e-5, torch.int16: 2e-3}[dtype]
    for spans in (
        [(0, 0, 255), (1, 0, 1)],
        [(0, 255, 531), (1, 1, 2), (2, 0, 17)],
        [(0, 531, 532)],
        [(2, 17, 19), (1, 2, 3)],
    ):
        batch = batch_of([(tables[seq], start, end) for seq, start, end in spans], block_size)
        qkv = torch.randn(len(batch.positions), (heads + 2 * kv_heads) * head_dim)
        expected = attend(REFERENCE, theirs, qkv, batch, head_dim, **options)
        actual = attend(backend, ours, qkv, batch, head_dim, **options)
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def test_a_cached_value_has_13_bits_at_any_size(backend):
    values = torch.randn(40, 512) * torch.logspace(-12, 12, 40)[:, None]
    # A sequence of one token attends to that token alone, so the output is the cached value.
    batch = batch_of([([block], 0, 1) for block in range(len(values))], 2)
    qkv = torch.cat([torch.zeros(len(values), 1024), values], dim=1)
    cached = attend(backend, backend.new_cache(40, 2, 1, 512, torch.int16), qkv, batch, 512)
    assert ((cached - values).abs() / values.abs().amax(1, keepdim=True)).max() < 1.01 * 2**-13


@pytest.mark.parametrize("head_dim", [2, 64, 512])
def test_the_largest_sums_of_attention_do_not_overflow(backend, head_dim):
    """Every key lies along every query, so the weights are even, and all values are the largest."""
    qkv = torch.full((300, 3 * head_dim), 3.0)
    cache = backend.new_cache(19, 16, 1, head_dim, torch.int16)

    def forward(ops):
        no_turn = ops.rotary(torch.zeros(head_dim // 2), 1.0)
        return ops.attention(ops.embed(backend.pack([qkv])), no_turn, cache)

    attended = backend.compile(forward)(rows(300))
    torch.testing.assert_close(attended, qkv[:, :head_dim], atol=0, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16])
def test_sequences_that_share_blocks_get_the_bits_that_each_gets_alone(backend, dtype):
    heads, head_dim, block_size = 3, 20, 16
    cache = backend.new_cache(200, block_size, 2, head_dim, dtype)

    def run(spans, qkv):
        return attend(backend, cache, qkv, batch_of(spans, block_size), head_dim).clone()

    width = 2 * (heads + 2) * head_dim
    run([(list(range(50)), 0, 800)], torch.randn(800, width))
    spans = []
    for index, (shared, length) in enumerate([(50, 1), (50, 3), (33, 1), (16, 2), (2, 1), (50, 1)]):
        start = shared * block_size
        spans.append(([*range(shared), 60 + index], start, start + length))
    parts = [torch.randn(end - start, width) for _, start, end in spans]
    alone = [run([span], qkv) for span, qkv in zip(spans, parts, strict=True)]
    assert torch.equal(run(spans, torch.cat(parts)), torch.cat(alone))


def test_rotation_is_right_to_the_last_bit_or_so_at_any_position(backend):
    frequencies = 1e6 ** -torch.linspace(0, 1, 64)
    for start in (0, 1_000_000):
        batch = batch_of([([0] * (start // 4096 + 1), start, start + 50)], 4096)
        found = backend.compile(lambda ops: ops.rotary(frequencies, 1.0))(batch)
        angles = (batch.positions[:, None] * frequencies).double()
        expected = torch.cat([angles.cos(), angles.sin()], dim=1)
        assert (found - expected).abs().max() < 2**-24


def test_an_index_out_of_range_is_an_exception(backend):
    cache = backend.new_cache(2, 16, 1, 4, torch.float32)
    with pytest.raises(IndexError, match="token_ids holds 3"):
        attend(backend, cache, torch.zeros(3, 12), rows(4), 4)
    with pytest.raises(IndexError, match="slot_mapping holds 32"):
        attend(backend, cache, torch.zeros(40, 12), rows(40), 4)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_run_the_kernels(backend):
    table = backend.pack([torch.ones(40, 8)])
    run = backend.compile(lambda ops: ops.embed(table))
    batch = rows(40)
    child = os.fork()
    if child == 0:
        os._exit(run(batch).tolist() != [[1.0] * 8] * 40)
    assert os.waitpid(child, 0)[1] == 0
