"""Powers and logarithms of small tensors, with the same bits on every machine.

torch takes these from a library that differs between CPUs. `decimal` computes them in integers.
"""

import decimal
import functools
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_CONTEXT = decimal.Context(prec=20, traps=[])


def exp(x: Tensor) -> Tensor:
    return _map(_CONTEXT.exp, x)


def log(x: Tensor) -> Tensor:
    return _map(_CONTEXT.ln, x)


def power(base: float, exponents: Tensor) -> Tensor:
    return _map(functools.partial(_power, base), exponents)


class PortablePowers(TorchFunctionMode):
    """Within it, `number ** tensor` is `power`, in transformers' code too."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__rpow__:
            return power(args[1], args[0])
        return func(*args, **kwargs or {})


@functools.lru_cache(4096)  # every layer asks for the same ones
def _power(base: float, exponent: Decimal) -> Decimal:
    return _CONTEXT.power(Decimal(base), exponent)


def _map(function: Callable[[Decimal], Decimal], x: Tensor) -> Tensor:
    values = [float(function(Decimal(each))) for each in x.flatten().tolist()]
    return torch.tensor(values, dtype=x.dtype, device=x.device).view(x.shape)
