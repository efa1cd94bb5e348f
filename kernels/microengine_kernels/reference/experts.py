"""A mixture of experts in plain torch. Nothing is read back from the device."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..settings import Gate, Routing
from .arithmetic import gated, join_halves
from .matrices import RowMatrix

_TILES_AT_ONCE = 4  # each takes a copy of its expert's weights
_TINY = 1e-20  # keeps a sum of sigmoids from being 0


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Returns each token's experts and their weights, both `[tokens, top_k]`."""
    logits = logits.float()
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(-1)
    merits = scores + routing.choice_bias
    if routing.top_groups < routing.num_groups:
        groups = merits.unflatten(1, (routing.num_groups, -1))
        best_groups = _best(groups.topk(2).values.sum(-1), routing.top_groups)
        penalties = torch.full_like(groups[..., 0], -torch.inf).scatter(1, best_groups, 0)
        merits = (groups + penalties[..., None]).flatten(1)

    chosen = _best(merits, routing.top_k)
    weights = scores.gather(1, chosen)
    if routing.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + _TINY)
    return chosen, weights * routing.scales[chosen]


def _best(merits: Tensor, count: int) -> Tensor:
    return merits.argsort(dim=-1, descending=True, stable=True)[:, :count]


def run_experts(
    x: Tensor,
    chosen: Tensor,
    entries: Tensor,
    gate_up: RowMatrix,
    down: RowMatrix,
    gate: Gate,
    multiply: Callable[[Tensor, RowMatrix, Tensor, Tensor], Tensor],
) -> Tensor:
    """Returns `[tokens, top_k, width]`, the output of each token's chosen experts.

    The choices are sorted by expert into tiles of one height. The host knows a bound on the number
    of those, so it need not see the choices. `entries` are theirs among the adapters.
    """
    num_experts, width, _ = down.stored.shape
    num_choices = chosen.numel()
    height = max(1, num_choices // num_experts)
    num_tiles = min(num_choices, num_choices // height + num_experts)

    experts, order = chosen.flatten().sort()
    counts = experts.new_zeros(num_experts).index_add_(0, experts, torch.ones_like(experts))
    rooms = (counts + height - 1) // height * height
    padding_before = (rooms - counts).cumsum(0) - (rooms - counts)
    rows = torch.arange(num_choices, device=x.device) + padding_before[experts]

    tiles = x.new_zeros(num_tiles * height, x.shape[1])
    tiles[rows] = x[order // chosen.shape[1]]
    tiles = tiles.view(num_tiles, height, x.shape[1])
    expert_of_tile = experts.new_zeros(num_tiles).scatter_(0, rows // height, experts)

    tiled_entries = entries.new_zeros(num_tiles * height).scatter_(
        0, rows, entries.flatten()[order]
    )
    tiled_entries = tiled_entries.view(num_tiles, height)

    results = x.new_empty(num_tiles, height, width)
    for first in range(0, num_tiles, _TILES_AT_ONCE):
        some = slice(first, first + _TILES_AT_ONCE)
        products = multiply(tiles[some], gate_up, expert_of_tile[some], tiled_entries[some])
        inner = join_halves(products, gate) if gate_up.gated else gated(products, products, gate)
        results[some] = multiply(inner, down, expert_of_tile[some], tiled_entries[some])

    out = x.new_empty(num_choices, width)
    out[order] = results.flatten(0, 1)[rows]
    return out.view(*chosen.shape, width)
