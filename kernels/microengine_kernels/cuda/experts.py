"""A mixture of experts with no sort and no read-back, so that a graph can replay it.

Routing appends each choice to its expert's list with an atomic. No row of a product depends on its
place, so the order of a list cannot matter. A token's results are added in the order of its ranks.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..reference.matrices import RowMatrix
from ..settings import Gate, Routing
from .chain import aligned, launch_options, wait_for_inputs
from .pointwise import apply_gates
from .stack import Members, multiply_by_expert
from .tiles import Tile

_TINY = tl.constexpr(1e-20)  # keeps a sum of sigmoids from being 0
_OUT = tl.constexpr(float("-inf"))  # the merit of what is out of the running
_COMBINE_TILE = 512


@triton.jit
def _keep_best_groups(
    merits: tl.tensor, GROUP_SIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr
) -> tl.tensor:
    """Puts the experts of all but the best groups out of the running."""
    experts = tl.arange(0, merits.shape[0])
    groups = experts // GROUP_SIZE
    group_merits = tl.full(merits.shape, _OUT, tl.float32)  # each expert holds its group's
    for group in range(GROUPS):
        own = tl.where(groups == group, merits, _OUT)
        best, best_expert = tl.max(own, axis=0, return_indices=True)
        second = tl.max(tl.where(experts == best_expert, _OUT, own))
        group_merits = tl.where(groups == group, best + second, group_merits)

    kept = tl.full(merits.shape, _OUT, tl.float32)
    for _ in range(TOP_GROUPS):
        is_best = groups == tl.argmax(group_merits, axis=0) // GROUP_SIZE
        kept = tl.where(is_best, merits, kept)
        group_merits = tl.where(is_best, _OUT, group_merits)
    return kept


@triton.jit(do_not_specialize=["num_tokens"])
def _route_kernel(
    logits: tl.tensor,
    scales: tl.tensor,
    choice_bias: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    choices: tl.tensor,
    chosen_experts: tl.tensor,
    num_tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PADDED_RANKS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    experts = tl.arange(0, PADDED_EXPERTS)
    exists = experts < EXPERTS
    wait_for_inputs(CHAINED)

    x = tl.load(logits + token * EXPERTS + experts, mask=exists, other=_OUT).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(x)
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    merits = scores + tl.load(choice_bias + experts, mask=exists, other=0.0)
    merits = tl.where(merits == merits, merits, 0.0)  # even a NaN must choose distinct experts
    merits = tl.where(exists, merits, _OUT)
    if TOP_GROUPS < GROUPS:
        merits = _keep_best_groups(merits, EXPERTS // GROUPS, GROUPS, TOP_GROUPS)

    ranks = tl.arange(0, PADDED_RANKS)
    chosen = tl.zeros((PADDED_RANKS,), tl.int32)
    shares = tl.zeros((PADDED_RANKS,), tl.float32)
    for rank in range(TOP_K):
        expert = tl.argmax(merits, axis=0)
        chosen = tl.where(ranks == rank, expert, chosen)
        shares = tl.where(ranks == rank, tl.sum(tl.where(experts == expert, scores, 0.0)), shares)
        merits = tl.where(experts == expert, _OUT, merits)
    if NORMALIZE:
        shares /= tl.sum(shares) + _TINY

    is_real = ranks < TOP_K
    own = token * TOP_K + ranks
    tl.store(weights + own, shares * tl.load(scales + chosen), mask=is_real)
    if chosen_experts is not None:
        tl.store(chosen_experts + own, chosen, mask=is_real)
    places = tl.atomic_add(counts + chosen, 1, mask=is_real, sem="relaxed")
    tl.store(choices + chosen * num_tokens + places, own, mask=is_real)


@triton.jit
def _combine_kernel(
    results: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Adds up a token's results. One program also clears the counts for the next layer."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask = columns < WIDTH
    wait_for_inputs(CHAINED)

    total = tl.zeros((TILE,), tl.float32)
    for rank in tl.static_range(TOP_K):
        choice = token * TOP_K + rank
        result = tl.load(results + choice * WIDTH + columns, mask=mask, other=0.0)
        total = tl.fma(result.to(tl.float32), tl.load(weights + choice), total)
    if residual is not None:
        total += tl.load(residual + token * WIDTH + columns, mask=mask, other=0.0)
    tl.store(out + token * WIDTH + columns, total, mask=mask)

    if (token == 0) & (tl.program_id(1) == 0):
        experts = tl.arange(0, PADDED_EXPERTS)
        tl.store(counts + experts, 0, mask=experts < EXPERTS)


def mix_experts(
    x: Tensor,
    logits: Tensor,
    routing: Routing,
    gate_up: RowMatrix,
    down: RowMatrix,
    *,
    gate: Gate,
    residual: Tensor | None,
    counts: Tensor,
    tile: Tile,
    lora_terms: Callable[[Tensor, RowMatrix, Tensor], Tensor | None] | None = None,
) -> Tensor:
    """Returns the float32 `residual` plus the weighted sum of each token's experts.

    `counts` is int32 `[experts]`, and is all 0 both before and after.
    """
    num_tokens, num_experts = logits.shape
    width = down.stored.shape[1]
    out = x.new_empty((num_tokens, width), dtype=torch.float32)
    if num_tokens == 0:
        return out

    padded_experts = triton.next_power_of_2(num_experts)
    weights = out.new_empty(num_tokens, routing.top_k)
    members = Members(counts, choices=counts.new_empty(num_experts, num_tokens))
    chosen = counts.new_empty(num_tokens, routing.top_k)
    _route_kernel[(num_tokens,)](
        logits=aligned(logits),
        scales=routing.scales,
        choice_bias=routing.choice_bias,
        weights=weights,
        counts=counts,
        choices=members.choices,
        chosen_experts=chosen if lora_terms else None,
        num_tokens=num_tokens,
        EXPERTS=num_experts,
        TOP_K=routing.top_k,
        SIGMOID=routing.sigmoid,
        NORMALIZE=routing.normalize,
        GROUPS=routing.num_groups,
        TOP_GROUPS=routing.top_groups,
        PADDED_EXPERTS=padded_experts,
        PADDED_RANKS=triton.next_power_of_2(routing.top_k),
        num_warps=1,
        **launch_options(),
    )

    def multiply(rows: Tensor, stack: RowMatrix, sharing: int) -> Tensor:
        terms = lora_terms(rows, stack, chosen) if lora_terms else None
        return multiply_by_expert(rows, stack, members, routing.top_k, sharing, tile, gate, terms)

    inner = multiply(x, gate_up, sharing=routing.top_k)
    if not gate_up.gated:
        inner = apply_gates(inner, inner, gate)
    results = multiply(inner, down, sharing=1)
    _combine_kernel[(num_tokens, triton.cdiv(width, _COMBINE_TILE))](
        results=results,
        weights=weights,
        residual=residual,
        out=out,
        counts=counts,
        WIDTH=width,
        TOP_K=routing.top_k,
        EXPERTS=num_experts,
        PADDED_EXPERTS=padded_experts,
        TILE=_COMBINE_TILE,
        **launch_options(),
    )
    return out
