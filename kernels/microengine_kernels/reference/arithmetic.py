"""The small formulas that several reference ops share."""

import torch
from torch import Tensor

from ..settings import Gate, Norm


def unit_rms(x: Tensor, eps: float) -> Tensor:
    """Scales the last dimension to a root mean square of 1."""
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return unit_rms(x, norm.eps) * norm.weight


def rotate(x: Tensor, rotary: Tensor) -> Tensor:
    """Turns the start of each of `[tokens, heads, dim]`, pairing its first half with its second."""
    cos, sin = rotary[:, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    low, high, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)


def join_halves(products: Tensor, gate: Gate) -> Tensor:
    """Applies a gate to rows that hold the gate's products and the up projection's in turn."""
    gates, ups = products.unflatten(-1, (-1, 2)).unbind(-1)
    return gated(gates, ups, gate)


def gated(gates: Tensor, ups: Tensor, gate: Gate) -> Tensor:
    gates = gates.float().clamp(max=gate.limit)
    ups = ups.float().clamp(-gate.limit, gate.limit) + gate.offset
    return gates * (gates * (gate.slope + gate.cubic * gates * gates)).sigmoid() * ups
