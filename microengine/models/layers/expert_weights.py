"""Finds a layer's experts, in any of the layouts that checkpoints store them in.

Each rank takes a slice of every expert, so the ranks stay in step whatever the router does.
"""

from typing import NamedTuple

import torch

from microengine_kernels.interface import Stack

from ...weights.loader import Fused, Loader, WeightSlice
from ...weights.shard import Channels


class ExpertSizes(NamedTuple):
    num_experts: int
    width: int
    inner: int


class ExpertWeights(NamedTuple):
    gate_up: Stack
    down: Stack


class _Expert(NamedTuple):
    gate_up: Fused
    down: Fused


def load_experts(
    load: Loader, parent: str, sizes: ExpertSizes, biased: bool, gated: bool = True
) -> ExpertWeights:
    """Loads the experts of the module `parent`. Only gpt-oss's are `biased`.

    The layouts are told apart by their names.
    """
    own = load.shard.part(Channels(sizes.inner))
    name = f"{parent}.experts"
    if not gated:
        experts = _ungated(load, name, sizes, own)
    elif f"{parent}.input_linear.weight" in load:  # the names in Granite's files
        stacks = f"{parent}.input_linear.weight", f"{parent}.output_linear.weight"
        experts = _stacked(*stacks, sizes, own)
    elif f"{name}.gate_up_proj" not in load:
        experts = _separate(load, name, sizes, own, biased)
    elif biased:
        experts = _transposed(load, name, sizes, own)
    else:
        experts = _stacked(f"{name}.gate_up_proj", f"{name}.down_proj", sizes, own)
    return ExpertWeights(
        gate_up=load.stack([expert.gate_up for expert in experts], gated=gated),
        down=load.stack([expert.down for expert in experts]),
    )


def _separate(
    load: Loader, name: str, sizes: ExpertSizes, own: slice, biased: bool
) -> list[_Expert]:
    """Each expert has three tensors of its own."""
    *halves, down = "gate_proj", "up_proj", "down_proj"
    if f"{name}.0.w1.weight" in load:  # Mixtral's names
        *halves, down = "w1", "w3", "w2"

    experts = []
    for index in range(sizes.num_experts):
        prefix = f"{name}.{index}"
        gate_up = [
            WeightSlice(f"{prefix}.{half}.weight", (sizes.inner, sizes.width), own)
            for half in halves
        ]
        cut = WeightSlice(f"{prefix}.{down}.weight", (sizes.width, sizes.inner), columns=own)
        if not biased:
            experts.append(_Expert(Fused(gate_up), Fused([cut])))
            continue
        biases = [load.floats(f"{prefix}.{half}.bias", sizes.inner)[own] for half in halves]
        down_bias = load.floats(f"{prefix}.{down}.bias", sizes.width)
        if load.shard.rank > 0:  # the ranks' results are summed
            down_bias.zero_()
        experts.append(_Expert(Fused(gate_up, torch.cat(biases)), Fused([cut], down_bias)))
    return experts


def _ungated(load: Loader, name: str, sizes: ExpertSizes, own: slice) -> list[_Expert]:
    """Each expert has only an up and a down projection, by itself or in a stack."""
    is_stacked = f"{name}.up_proj" in load

    def matrix(index: int, leaf: str, *shape: int) -> WeightSlice:
        if is_stacked:
            return WeightSlice(f"{name}.{leaf}", (sizes.num_experts, *shape), expert=index)
        return WeightSlice(f"{name}.{index}.{leaf}.weight", shape)

    return [
        _Expert(
            Fused([matrix(index, "up_proj", sizes.inner, sizes.width)._replace(rows=own)]),
            Fused([matrix(index, "down_proj", sizes.width, sizes.inner)._replace(columns=own)]),
        )
        for index in range(sizes.num_experts)
    ]


def _stacked(gate_up_name: str, down_name: str, sizes: ExpertSizes, own: slice) -> list[_Expert]:
    """One tensor holds every expert's gate and then its up projection, and another their down."""
    both = WeightSlice(gate_up_name, (sizes.num_experts, 2 * sizes.inner, sizes.width))
    down = WeightSlice(down_name, (sizes.num_experts, sizes.width, sizes.inner), columns=own)
    halves = [own, slice(sizes.inner + own.start, sizes.inner + own.stop)]
    return [
        _Expert(
            gate_up=Fused([both._replace(rows=rows, expert=index) for rows in halves]),
            down=Fused([down._replace(expert=index)]),
        )
        for index in range(sizes.num_experts)
    ]


def _transposed(load: Loader, name: str, sizes: ExpertSizes, own: slice) -> list[_Expert]:
    """The tensors are stacked with their inputs first, and gate and up channels alternate."""
    count, width, inner = sizes
    both = WeightSlice(f"{name}.gate_up_proj", (count, width, 2 * inner), transposed=True)
    down = WeightSlice(f"{name}.down_proj", (count, inner, width), columns=own, transposed=True)
    halves = [slice(2 * own.start + half, 2 * own.stop, 2) for half in range(2)]

    biases = load.floats(f"{name}.gate_up_proj_bias", count, inner * 2).view(count, inner, 2)
    biases = biases[:, own].mT.flatten(1)
    down_biases = load.floats(f"{name}.down_proj_bias", count, width)
    if load.shard.rank > 0:  # the ranks' results are summed
        down_biases.zero_()
    return [
        _Expert(
            Fused([both._replace(rows=rows, expert=index) for rows in halves], biases[index]),
            Fused([down._replace(expert=index)], down_biases[index]),
        )
        for index in range(count)
    ]
