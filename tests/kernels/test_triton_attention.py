"""Triton's attention against its reference and itself: interpreted, or with `--gpu` on a GPU."""

import math
from types import SimpleNamespace

import pytest
import torch

from microengine_kernels import Norm
from microengine_kernels.cpu.pages import reserve
from microengine_kernels.settings import HeadNorms, QueryScaling, Scoring
from microengine_kernels.transfer import HOST
from triton_cases import REFERENCE, assert_close, batch_of

pytest.importorskip("triton")
attention = pytest.importorskip("microengine_kernels.cuda.attention")
attention_work = pytest.importorskip("microengine_kernels.cuda.attention_work")

LENGTH = 200  # of the sequences that are compared to the bit: three pieces of 64 and some keys


@pytest.fixture(autouse=True)
def short_segments(monkeypatch):
    """Two pieces make a segment, and two items fill the GPU."""
    monkeypatch.setattr(attention, "SEGMENT_SIZE", 128)
    monkeypatch.setattr(attention, "multiprocessor_count", lambda device: 2)


def attend(backend, cache, qkv, spans, norm=None, turning=None, sinks=None, **options):
    _, block_size, _, _, head_dim = cache.shape
    frequencies = (100.0 ** -torch.linspace(0, 1, (turning or head_dim) // 2)).to(backend.device)
    norms = None
    if norm is not None:
        weights = [Norm(weight.to(backend.device), 1e-6) for weight in norm]
        across_heads = len(norm[0]) > head_dim
        norms = HeadNorms(*weights, values=turning is not None, across_heads=across_heads)
    if sinks is not None:
        options["sinks"] = sinks.to(backend.device)
    scoring = Scoring(**options)

    def forward(ops):
        inputs = ops.embed(backend.pack([qkv])).to(qkv.dtype)
        return ops.attention(
            inputs, ops.rotary(frequencies, 1.1), cache, norms=norms, scoring=scoring
        )

    return backend.compile(forward)(batch_of(spans, block_size, backend.device)).cpu().float()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_size", "options"),
    [
        (9, 3, 64, 16, {}),
        (1, 1, 256, 32, {"softcap": 1.5}),
        (7, 1, 80, 6, {"window": 5, "turning": 20, "scale": 0.2, "sinks": torch.arange(7.0) - 3}),
        (20, 1, 128, 16, {"window": 140, "softcap": 3.0}),
        (9, 3, 24, 16, {"scale": 0.1, "query_scaling": QueryScaling(beta=0.2, period=7)}),
    ],
)
def test_attention_in_every_state_over_a_dirty_cache(
    subject, heads, kv_heads, head_dim, block_size, options
):
    backend, dtype = subject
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
    if "query_scaling" in options:  # this case has norms across the heads too
        norm = [torch.rand(count * head_dim) + 0.5 for count in (heads, kv_heads)]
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


class Sequence:
    """Random queries, keys and values, for calls to the kernel with no rotation before it."""

    def __init__(self, dtype, length=LENGTH, group_size=3, kv_heads=1, head_dim=16):
        self.queries = torch.randn(length, kv_heads * group_size, head_dim).to(dtype)
        self.entries = torch.randn(length, 2, kv_heads, head_dim).to(dtype)

    def expected(self, start, end, window=None, softcap=None):
        _, heads, head_dim = self.queries.shape
        entries = self.entries[:end].double()
        keys, values = entries.repeat_interleave(heads // entries.shape[2], dim=2).unbind(1)
        queries = self.queries[start:end].to(self.entries.dtype).double()
        scores = torch.einsum("qhd,khd->hqk", queries, keys) / math.sqrt(head_dim)
        if softcap:
            scores = softcap * (scores / softcap).tanh()
        distance = torch.arange(start, end)[:, None] - torch.arange(end)
        scores.masked_fill_((distance < 0) | (distance >= (window or end)), -torch.inf)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).flatten(1).float()


class Steps:
    """Runs steps of (sequence, start, end) spans, each on a new cache that is otherwise NaN."""

    def __init__(self, device, uniform_tiles=False, **options):
        self.device = device
        self.scoring = Scoring(**options)
        self.uniform_tiles = uniform_tiles
        self.splits = []  # for each span of the latest step

    def run(self, spans, *, short=False, block_size=16, table_width=0, spare_tokens=0):
        """Returns the output of each span."""
        counts = [end - start for _, start, end in spans]
        width = math.ceil(max(end for _, _, end in spans) / block_size)
        tables = torch.zeros(len(spans), max(width, table_width), dtype=torch.int32)
        tables[:, :width] = 1 + torch.randperm(len(spans) * width).view(-1, width)

        entries = spans[0][0].entries
        shape = (1 + len(spans) * width, block_size, *entries.shape[1:])
        cache = entries.new_full(shape, torch.nan)
        for table, (sequence, _, end) in zip(tables, spans, strict=True):
            positions = torch.arange(end)
            cache[table[positions // block_size], positions % block_size] = sequence.entries[:end]

        queries = torch.cat([sequence.queries[start:end] for sequence, start, end in spans])
        padding = (0, entries[0].numel(), 0, spare_tokens)
        qkv = torch.nn.functional.pad(queries.flatten(1), padding, value=torch.nan)
        paging = SimpleNamespace(
            query_start_loc=torch.tensor([0, *counts]).cumsum(0).int().to(self.device),
            seq_lens=torch.tensor([end for _, _, end in spans]).int().to(self.device),
            block_tables=tables.to(self.device),
            slot_mapping=None,
            window_slot_mapping=torch.empty(0),
            short_queries=short,
        )
        step = attention.StepAttention(paging, self.uniform_tiles)
        out = step.attend(qkv.to(self.device), cache.to(self.device), self.scoring)
        (work,) = step.work_lists.values()
        self.splits = work[:-1, attention_work.SPLITS.value].tolist()
        return out.cpu()[: sum(counts)].split(counts)

    def alone(self, sequence, start, end, **layout):
        return self.run([(sequence, start, end)], **layout)[0]


@pytest.fixture
def exact_subject(subject):
    """The device and the type, with a `tl.dot` that treats all rows alike."""
    backend, dtype = subject
    return backend.device, dtype


def assert_same_bits(actual, expected):
    assert actual.isfinite().all()
    assert torch.equal(actual.view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.grid
@pytest.mark.parametrize("options", [{}, {"window": 5}, {"window": 150, "softcap": 2.0}], ids=str)
def test_every_form_gives_the_same_bits(exact_subject, monkeypatch, options):
    device, dtype = exact_subject
    steps = Steps(device, **options)
    sequence = Sequence(dtype, group_size=1)
    other = Sequence(dtype, group_size=1)
    whole = steps.alone(sequence, 0, LENGTH)
    assert_close(whole.float(), sequence.expected(0, LENGTH, **options), dtype)

    def check(start, end, **layout):
        assert_same_bits(steps.alone(sequence, start, end, **layout), whole[start:end])

    check(123, 196, block_size=7)  # a chunk
    check(63, 64, block_size=256)
    check(190, 195, short=True)  # drafts, on both sides of a piece's edge
    check(191, 192, short=True, block_size=1)
    check(192, 193, short=True, table_width=4096)
    splits = 1 if options.get("window") == 5 else 2
    assert steps.splits == [splits]
    check(125, 131, short=True)  # and of a segment's
    assert steps.splits == [2]

    mixed = steps.run([(other, 3, 8), (other, 0, 0), (sequence, 197, 200), (other, 9, 10)])
    assert_same_bits(mixed[2], whole[197:])
    assert steps.splits == [1, 1, splits, 1]
    decodes = steps.run([(other, 2, 3), (sequence, 199, 200), (other, 0, 0)], short=True)
    assert_same_bits(decodes[1], whole[199:])
    assert steps.splits == [1, splits, 1]

    monkeypatch.setattr(attention, "MAX_PARTS_BYTES", 1)
    check(190, 195, short=True)
    check(199, 200, short=True)
    assert steps.splits == [1]


@pytest.mark.grid
@pytest.mark.parametrize(
    ("group_size", "kv_heads", "head_dim"),
    [(3, 2, 2), (5, 1, 18), (71, 1, 64), (4, 2, 128), (2, 1, 200), (17, 1, 512)],
)
def test_any_group_size_and_head_size(exact_subject, monkeypatch, group_size, kv_heads, head_dim):
    device, dtype = exact_subject
    if device != HOST or group_size < 16:  # the interpreter takes long to merge many heads
        monkeypatch.setattr(attention, "SEGMENT_SIZE", 64)
    steps = Steps(device)
    sequence = Sequence(dtype, 66, group_size, kv_heads, head_dim)
    chunk = steps.alone(sequence, 63, 66)
    assert_close(chunk.float(), sequence.expected(63, 66), dtype)
    assert_same_bits(steps.alone(sequence, 65, 66, short=True), chunk[2:])


def test_pieces_that_a_row_cannot_see_leave_no_trace_in_a_zeros_sign(exact_subject):
    device, dtype = exact_subject
    steps = Steps(device)
    sequence = Sequence(dtype, group_size=1)
    # The first piece sums to 0. The second is negative, but so slight that folding it in gives -0.
    sequence.queries[:] = 1
    sequence.entries[:64] = 0
    sequence.entries[64:, 0] = -24
    sequence.entries[64:, 1] = -1e-7
    zeros = torch.zeros(1, 16, dtype=dtype)
    assert_same_bits(steps.alone(sequence, 127, 130)[:1], zeros)
    assert_same_bits(steps.alone(sequence, 127, 128), zeros)
    assert_same_bits(steps.alone(sequence, 127, 128, short=True), zeros)


def test_a_long_context_is_split_in_any_company_while_there_is_room(exact_subject, monkeypatch):
    device, dtype = exact_subject
    steps = Steps(device)
    long = Sequence(dtype, length=128 * 6, group_size=1)
    spans = [(long, 0, 70), (long, 767, 768), (long, 130, 131), (long, 766, 768)]
    split = torch.cat(steps.run(spans))
    assert steps.splits == [1, 6, 1, 6]
    assert_close(split[-2:].float(), long.expected(766, 768), dtype)

    monkeypatch.setattr(attention, "MAX_PARTS_BYTES", 7 * (16 + 2) * 4)
    assert_same_bits(torch.cat(steps.run(spans, table_width=4096, spare_tokens=2)), split)
    assert steps.splits == [1, 6, 1, 1]


def test_sequences_that_fill_the_gpu_are_not_split(exact_subject):
    device, dtype = exact_subject
    steps = Steps(device)
    sequence = Sequence(dtype, length=130, group_size=1)
    decodes = steps.run([(sequence, 129, 130)] * 4, short=True)
    assert steps.splits == [1] * 4
    assert_same_bits(decodes[3], steps.alone(sequence, 129, 130, short=True))
    assert steps.splits == [2]


def test_no_step_folds_more_than_512_in_series_at_128k_tokens(monkeypatch):
    monkeypatch.undo()
    smallest_piece = 16
    assert attention.SEGMENT_SIZE // smallest_piece + 128 * 1024 // attention.SEGMENT_SIZE <= 512


@pytest.mark.parametrize("short", [False, True])
def test_a_nan_reaches_no_other_sequence(exact_subject, short):
    device, dtype = exact_subject
    steps = Steps(device)
    sequence = Sequence(dtype, length=9)
    broken = Sequence(dtype, length=9)
    broken.entries[2, 1] = torch.nan
    before, between, after = steps.run(
        [(broken, 7, 9), (sequence, 4, 6), (broken, 2, 3)], short=short
    )
    assert before.isnan().all()
    assert after.isnan().all()
    assert_same_bits(between, steps.alone(sequence, 4, 6))


def test_huge_scores_do_not_overflow(exact_subject):
    device, dtype = exact_subject
    sequence = Sequence(dtype, length=70)
    sequence.queries *= 10000
    sequence.entries[:, 0] *= 10000
    actual = Steps(device).alone(sequence, 66, 70)
    assert_close(actual.float(), sequence.expected(66, 70), dtype)


def test_the_queries_type_may_differ_from_the_caches(exact_subject):
    device, dtype = exact_subject
    sequence = Sequence(torch.float32, length=70)
    sequence.entries = sequence.entries.to(dtype)
    chunk = Steps(device).alone(sequence, 66, 70)
    assert chunk.dtype == torch.float32
    assert_close(chunk, sequence.expected(66, 70), dtype)
    assert_same_bits(Steps(device).alone(sequence, 69, 70, short=True), chunk[3:])


def test_uniform_tiles_are_exact_where_tall_tiles_round_differently(
    interpreted_triton, monkeypatch
):
    from triton.runtime.interpreter import InterpreterBuilder

    ordered_dot = InterpreterBuilder.create_dot

    def uneven_dot(*arguments):
        result = ordered_dot(*arguments)
        if len(result.data) > 16:
            result.data *= 1.01
        return result

    monkeypatch.setattr(InterpreterBuilder, "create_dot", uneven_dot)
    torch.manual_seed(0)
    sequence = Sequence(torch.float16, length=9)
    decode = Steps(HOST).alone(sequence, 8, 9, short=True)
    assert not torch.equal(Steps(HOST).alone(sequence, 0, 9)[8:], decode)
    assert_same_bits(Steps(HOST, uniform_tiles=True).alone(sequence, 0, 9)[8:], decode)
