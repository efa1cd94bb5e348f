"""Runs each op that an engine would use against its reference on the CPU."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from microengine_kernels import Backend, Norm, select_backend
from microengine_kernels.interface import Activation, Ops
from microengine_kernels.reference.backend import ReferenceBackend
from microengine_kernels.transfer import HOST, send

from ..sampling.masks import Masks
from ..sampling.params import SamplingParams
from ..sampling.sampler import Sampler
from ..sampling.state import SamplingState
from ..scheduler.plan import Span
from ..scheduler.sequence import Sequence
from .batch_builder import build_batch
from .devices import Placement

_WIDTH, _KV_HEADS, _HEAD_DIM, _BLOCK_SIZE, _LENGTH = 384, 1, 64, 16, 160
_STEPS = {  # the (start, end, known tokens) of two sequences
    "prefill": [(0, 140, 140), (0, 9, 20)],
    "chunk": [(140, 141, 141), (9, 20, 20)],
    "decode": [(141, 142, 142), (20, 21, 21)],
    "drafts": [(142, 146, 143), (21, 22, 22)],
}
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}

Finding = tuple[str, float, float]  # an op, its error, and the most that it may be


def _op_results(
    backend: Backend, dtype: torch.dtype, run_in: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    generator = torch.Generator().manual_seed(0)

    def random(rows: int, scale: float = _WIDTH**-0.5) -> Tensor:
        return (torch.randn(rows, _WIDTH, generator=generator) * scale).to(dtype).to(run_in)

    table, square = (
        backend.pack([random(_LENGTH, 1)]),
        backend.pack([random(_WIDTH)], random(1)[0].float()),
    )
    gated = backend.pack([random(100), random(100)], gated=True)
    norm = Norm((1 + random(1)[0].float()).to(backend.device), 1e-6)
    frequencies = (1e4 ** -torch.linspace(0, 1, _HEAD_DIM // 2)).to(backend.device)
    cache_dtype = run_in if run_in == torch.float32 else backend.half_cache_dtype(run_in)
    cache = backend.new_cache(20, _BLOCK_SIZE, _KV_HEADS, _HEAD_DIM, cache_dtype)
    sequences = [Sequence(range(_LENGTH), _LENGTH) for _ in range(2)]
    sequences[0].blocks, sequences[1].blocks = list(range(19, 0, -2)), list(range(0, 20, 2))

    def run(step: str, forward: Callable[[Ops], Activation]) -> Tensor:
        plan = [
            Span(sequence, *span) for sequence, span in zip(sequences, _STEPS[step], strict=True)
        ]
        return backend.compile(forward)(build_batch(plan, _BLOCK_SIZE, backend.device)).to(
            HOST, torch.float32, copy=True
        )

    def add_and_norm(ops: Ops) -> Activation:
        return ops.linear(
            ops.linear(ops.embed(table), square, add_to=ops.embed(table)), square, norm=norm
        )

    def attention(ops: Ops) -> Activation:
        return ops.attention(
            ops.linear(ops.embed(table), square), ops.rotary(frequencies, 1.0), cache
        )

    yield "embed and select", run("chunk", lambda ops: ops.select_outputs(ops.embed(table)))
    yield "matmul", run("prefill", lambda ops: ops.linear(ops.embed(table), square))
    yield "add and norm", run("prefill", add_and_norm)
    yield "SiLU gate", run("prefill", lambda ops: ops.linear(ops.embed(table), gated))
    for step in _STEPS:
        yield f"RoPE and attention, {step}", run(step, attention)


def check_model_ops(placement: Placement, dtype: torch.dtype) -> Iterator[Finding]:
    """Errors are relative to the largest value of the float32 reference."""
    ours = _op_results(select_backend(placement.device, placement.cpu_kernels), dtype, dtype)
    for (name, result), (_, expected) in zip(
        ours, _op_results(ReferenceBackend(HOST), dtype, torch.float32), strict=True
    ):
        yield (
            name,
            ((result - expected).abs().max() / expected.abs().max()).item(),
            _TOLERANCE[dtype],
        )


def check_sampler(placement: Placement, dtype: torch.dtype) -> Iterator[Finding]:
    size, rows = 5003, 16
    logits = (torch.randn(rows, size, generator=torch.Generator().manual_seed(0)) * 3).to(dtype)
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
    results = []
    for device, kernels, offload in (
        (placement.device, placement.cpu_kernels, placement.offload),
        (HOST, None, False),
    ):
        sampler, draws = Sampler(size, kernels, device, offload), []
        for row, best in enumerate(logits.float().topk(5).indices.tolist()):
            params = kinds[row % len(kinds)].replace(seed=row)
            draws.append(
                (SamplingState(params, best[:3], Masks.of(params, size, frozenset())), best[2:])
            )
        work = sampler.prepare(draws)
        results.append(sampler(logits.to(device), work, send(work.uploads, device)).wait())
    pairs = list(zip(*results, strict=True))
    yield "sampling", sum(ours.token != theirs.token for ours, theirs in pairs) / rows, 0
    gaps = [
        abs(a.logprob.logprob - b.logprob.logprob) if a.logprob and b.logprob else torch.inf
        for a, b in pairs
    ]
    yield "logprobs", max(gaps), 1e-4
