"""Runs each op that an engine would use against its reference on the CPU."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from microengine_kernels import Backend, Norm
from microengine_kernels.interface import Activation, Ops, Projection
from microengine_kernels.reference.backend import ReferenceBackend
from microengine_kernels.settings import DeltaNet, Routing
from microengine_kernels.transfer import HOST, upload

from ..core.batch import AttentionState, Batch, InputFormat, make_host_batch, upload_batch
from ..core.sampling.masks import BannedTokens, Masks
from ..core.sampling.params import SamplingParams
from ..core.sampling.sampler import Sample, Sampler
from ..core.sampling.state import SamplingState
from ..core.scheduler.plan import Plan, Span
from ..core.scheduler.sequence import Sequence
from ..core.worker.runner import Placement

_WIDTH = 384
_KV_HEADS = 1
_HEAD_DIM = 64
_BLOCK_SIZE = 16
_NUM_BLOCKS = 20
_LENGTH = 160
_LONE_POSITION = 77
_NUM_EXPERTS = 6
_LATENT_RANK = 32
# Four steps in a row, each with the (start, end, length) of two sequences.
_STEPS = {
    "prefill": [(0, 140, 140), (0, 9, 20)],
    "chunk": [(140, 141, 141), (9, 20, 20)],
    "decode": [(141, 142, 142), (20, 21, 21)],
    "drafts": [(142, 146, 143), (21, 22, 22)],
}
# An op's error may be this many roundings of its largest result, to its type and in its sums.
_ROUNDINGS = 8
_SUM_ROUNDINGS = 1024

_SAMPLER_ROWS = 16
_SAMPLER_VOCABULARY = 5003
_LOGPROB_TOLERANCE = 1e-4


_Results = Iterator[tuple[str, Tensor]]  # each op's name and output


class Finding(NamedTuple):
    """How far an op is from its reference."""

    op: str
    error: float
    tolerance: float

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance  # which NaN is not


def check_model_ops(backend: Backend, dtype: torch.dtype) -> Iterator[Finding]:
    """Checks the model's ops. Errors are relative to the largest value of the float32 reference."""
    actual = _OpTrials(backend, dtype, run_in=dtype).results()
    reference = _OpTrials(ReferenceBackend(HOST), dtype, run_in=torch.float32).results()
    return _compare(actual, reference, dtype)


def check_matmul(backend: Backend, dtype: torch.dtype) -> Iterator[Finding]:
    """Checks only the matmul, against its reference and with rows alone and in a batch."""
    trials = _OpTrials(backend, dtype, run_in=dtype)
    reference = _OpTrials(ReferenceBackend(HOST), dtype, run_in=torch.float32)
    yield from _compare(trials.matmul_results(), reference.matmul_results(), dtype)
    yield Finding("matmul, alone and batched", trials.share_of_products_that_differ(), 0)


def _compare(actual: _Results, reference: _Results, dtype: torch.dtype) -> Iterator[Finding]:
    epsilon = torch.finfo(dtype).eps
    sum_epsilon = torch.finfo(torch.float32).eps
    tolerance = (_ROUNDINGS * epsilon + _SUM_ROUNDINGS * sum_epsilon) / 2
    for (op, result), (_, expected) in zip(actual, reference, strict=True):
        error = (result - expected).abs().max() / expected.abs().max()
        yield Finding(op, error.item(), tolerance)


def check_sampler(placement: Placement, dtype: torch.dtype) -> Iterator[Finding]:
    """Checks that the sampler samples the reference's tokens, and reports its logprobs."""
    generator = torch.Generator().manual_seed(0)
    logits = (3 * torch.randn(_SAMPLER_ROWS, _SAMPLER_VOCABULARY, generator=generator)).to(dtype)
    actual = _samples(logits, placement)
    expected = _samples(logits, Placement(HOST, offload=False, num_threads=1, cpu_kernels=None))
    pairs = list(zip(actual, expected, strict=True))
    num_wrong = sum(ours.token != theirs.token for ours, theirs in pairs)
    yield Finding("sampling", num_wrong / len(pairs), 0)
    yield Finding("logprobs", max(_logprob_gap(*pair) for pair in pairs), _LOGPROB_TOLERANCE)


class _OpTrials:
    """Small forward passes on seeded weights, which are rounded to `dtype` and run in `run_in`."""

    def __init__(self, backend: Backend, dtype: torch.dtype, run_in: torch.dtype) -> None:
        self._backend = backend
        self._dtype = dtype
        self._run_in = run_in
        self._generator = torch.Generator().manual_seed(0)

        self._table = backend.pack([self._random(_LENGTH, scale=1)])
        self._square = backend.pack([self._random(_WIDTH)], self._random(1)[0].float())
        self._gated = backend.pack([self._random(100), self._random(100)], gated=True)
        self._norm = Norm((1 + self._random(1)[0].float()).to(backend.device), 1e-6)
        self._frequencies = (1e4 ** -torch.linspace(0, 1, _HEAD_DIM // 2)).to(backend.device)
        cache_dtype = run_in if run_in == torch.float32 else backend.half_cache_dtype(run_in)
        self._cache = backend.new_cache(_NUM_BLOCKS, _BLOCK_SIZE, _KV_HEADS, _HEAD_DIM, cache_dtype)

        self._sequences = [Sequence(range(_LENGTH), _LENGTH) for _ in range(2)]
        self._sequences[0].blocks = list(range(_NUM_BLOCKS - 1, 0, -2))
        self._sequences[1].state_slot = 1
        self._sequences[1].blocks = list(range(0, _NUM_BLOCKS, 2))

    def results(self) -> _Results:
        yield "embed and select", self._run("chunk", self._embed_and_select)
        yield from self.matmul_results()
        for step in _STEPS:
            yield f"RoPE and attention, {step}", self._run(step, self._attention)
        yield "experts", self._run("chunk", self._experts())
        for op, forward in {
            "DeltaNet": self._delta_net(),
            "latent attention": self._latent(),
        }.items():
            yield op, torch.cat([self._run(step, forward) for step in _STEPS])

    def matmul_results(self) -> _Results:
        yield "matmul", self._run("prefill", self._matmul)
        yield "add and norm", self._run("prefill", self._add_and_norm)
        yield "SiLU gate", self._run("prefill", self._gate)

    def share_of_products_that_differ(self) -> float:
        """Compares a token's products, when it is alone, with those of its row in a prefill."""
        sequence = self._sequences[0]
        shares: list[float] = []
        for forward in (self._add_and_norm, self._gate):
            together = self._run("prefill", forward)[_LONE_POSITION]
            lone = Span(sequence, _LONE_POSITION, _LONE_POSITION + 1, _LONE_POSITION + 1)
            (alone,) = self._run_plan([lone], forward)
            shares.append((alone != together).float().mean().item())
        return max(shares)

    def _random(self, rows: int, scale: float = _WIDTH**-0.5) -> Tensor:
        values = torch.randn(rows, _WIDTH, generator=self._generator) * scale
        return values.to(self._dtype).to(self._run_in)

    def _run(self, step: str, forward: Callable[[Ops], Activation]) -> Tensor:
        spans = zip(self._sequences, _STEPS[step], strict=True)
        plan = [Span(sequence, *positions) for sequence, positions in spans]
        return self._run_plan(plan, forward)

    def _run_plan(self, plan: list[Span[Sequence]], forward: Callable[[Ops], Activation]) -> Tensor:
        batch = build_batch(plan, _BLOCK_SIZE, self._backend.device)
        return self._backend.compile(forward)(batch).to(HOST, torch.float32, copy=True)

    def _embed_and_select(self, ops: Ops) -> Activation:
        return ops.select_outputs(ops.embed(self._table))

    def _matmul(self, ops: Ops) -> Activation:
        return ops.linear(ops.embed(self._table), self._square)

    def _add_and_norm(self, ops: Ops) -> Activation:
        total = ops.linear(ops.embed(self._table), self._square, add_to=ops.embed(self._table))
        return ops.linear(total, self._square, norm=self._norm)

    def _gate(self, ops: Ops) -> Activation:
        return ops.linear(ops.embed(self._table), self._gated)

    def _attention(self, ops: Ops) -> Activation:
        return ops.attention(self._matmul(ops), ops.rotary(self._frequencies, 1.0), self._cache)

    def _experts(self) -> Callable[[Ops], Activation]:
        """The router's logits are looked up, so that rounding cannot change a choice."""
        backend = self._backend
        halves = [[self._random(_WIDTH), self._random(_WIDTH)] for _ in range(_NUM_EXPERTS)]
        gate_up = backend.pack_stack(map(Projection, halves), gated=True)
        down = backend.pack_stack(Projection([self._random(_WIDTH)]) for _ in halves)
        logits = backend.pack([self._random(_LENGTH, scale=1)[:, :_NUM_EXPERTS].contiguous()])
        ones = torch.ones(_NUM_EXPERTS, device=backend.device)
        routing = Routing(top_k=2, sigmoid=False, normalize=True, scales=ones, choice_bias=0 * ones)

        def forward(ops: Ops) -> Activation:
            x = ops.embed(self._table)
            return ops.experts(x, ops.embed(logits), routing, gate_up, down, norm=self._norm)

        return forward

    def _delta_net(self) -> Callable[[Ops], Activation]:
        device = self._backend.device
        rates = torch.full((2,), 0.1, device=device)
        layer = DeltaNet(
            key_heads=1,
            value_heads=2,
            key_dim=_HEAD_DIM,
            value_dim=_HEAD_DIM,
            convolution=self._random(4, scale=1)[:, : 4 * _HEAD_DIM]
            .float()
            .contiguous()
            .to(device),
            decay_rates=rates,
            decay_biases=rates,
            norm=Norm(self._norm.weight[:_HEAD_DIM], self._norm.eps),
        )
        states = torch.zeros(len(self._sequences) + 1, layer.state_size, device=device)
        project = self._projection(layer.prepared_width + layer.value_width)
        return lambda ops: ops.delta_net(project(ops), layer, states)

    def _latent(self) -> Callable[[Ops], Activation]:
        width = _LATENT_RANK + _HEAD_DIM
        dtype = torch.float32 if self._run_in == torch.float32 else torch.float16
        shape = (_NUM_BLOCKS, _BLOCK_SIZE, width)
        cache = torch.zeros(shape, dtype=dtype, device=self._backend.device)
        norm = Norm(self._norm.weight[:_LATENT_RANK], self._norm.eps)
        queries = self._projection(2 * width)
        latents = self._projection(width)

        def forward(ops: Ops) -> Activation:
            rotary = ops.rotary(self._frequencies, 1.0)
            return ops.latent_attention(
                queries(ops), latents(ops), rotary, cache, norm, width**-0.5
            )

        return forward

    def _projection(self, width: int) -> Callable[[Ops], Activation]:
        matrix = self._backend.pack([self._random(width)])
        return lambda ops: ops.linear(ops.embed(self._table), matrix)


def build_batch(
    plan: Plan[Sequence],
    block_size: int,
    device: torch.device,
    extras: Mapping[str, numpy.ndarray] | None = None,
) -> Batch:
    """Builds one batch of plain text with no runner, to check or time single ops."""
    width = max(len(span.sequence.blocks) for span in plan)
    block_tables = numpy.zeros((len(plan), width), numpy.int32)
    for row, span in zip(block_tables, plan, strict=True):
        row[: len(span.sequence.blocks)] = span.sequence.blocks
    host = make_host_batch(plan, AttentionState.of(plan), block_tables, block_size, InputFormat())
    return upload_batch(host, device, extras)


def _samples(logits: Tensor, placement: Placement) -> list[Sample]:
    """Samples the rows with each kind of filter in turn, and penalties on their best tokens."""
    size = logits.shape[1]
    base = SamplingParams(
        repetition_penalty=1.5,
        frequency_penalty=1,
        allowed_token_ids=tuple(range(9, size)),
        logprobs=3,
    )
    kinds = [
        base.replace(temperature=0),
        base.replace(top_p=0.8),
        base.replace(top_k=20),
        base.replace(min_p=0.1),
    ]
    draws = []
    for row, best in enumerate(logits.float().topk(5).indices.tolist()):
        params = kinds[row % len(kinds)].replace(seed=row)
        state = SamplingState(params, best[:3], Masks(params, size, frozenset(), BannedTokens()))
        draws.append((state, best[2:]))

    device = placement.device
    sampler = Sampler(size, placement.cpu_kernels, device, placement.offload)
    work = sampler.prepare(draws)
    return sampler.sample(logits.to(device), work, upload(work.uploads, device)).wait()


def _logprob_gap(ours: Sample, theirs: Sample) -> float:
    if ours.logprob is None or theirs.logprob is None:
        return torch.inf
    return abs(ours.logprob.logprob - theirs.logprob.logprob)
