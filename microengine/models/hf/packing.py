"""Moves transformers' modules to a backend. On a CPU, their matmuls go to the C++ kernel."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from microengine_kernels import Backend
from microengine_kernels.cpu.backend import CpuBackend

from ...weights.precision import Precision


def move_to_backend(module: nn.Module, backend: Backend, precision: Precision) -> Any:
    """Returns the module that takes the place of `module`, which may be changed in place."""
    if isinstance(backend, CpuBackend):
        return _packed(module, backend, precision)
    for quantized in quantized_modules(module, backend, precision):
        _round(quantized, precision)
    return module.to(backend.device)


def quantized_modules(
    module: nn.Module, backend: Backend, precision: Precision
) -> Iterator[nn.Module]:
    """Yields the modules whose matrices `move_to_backend` quantises."""
    if not precision.quantization:
        return
    if _is_linear(module) or _are_plain_experts(module):
        yield module
    for name, child in module.named_children():
        if not (isinstance(backend, CpuBackend) and _is_router(name)):
            yield from quantized_modules(child, backend, precision)


def rounded_values(module: nn.Module, weight: Tensor, precision: Precision) -> Tensor:
    """Returns the float32 values that one of a module's matrices has once it is quantised."""
    if type(module) is Conv1D:
        return _rounded(weight.T, precision).T
    return _rounded(weight, precision)


class _PackedLinear(nn.Module):
    def __init__(self, linear: Any, backend: CpuBackend, precision: Precision) -> None:
        super().__init__()
        weight = linear.weight.T if type(linear) is Conv1D else linear.weight
        self._backend = backend
        self._num_outputs = len(weight)
        self._matrix = backend.pack([_converted(weight, precision)], linear.bias)

    def forward(self, x: Tensor) -> Tensor:
        product = self._backend.multiply(x.reshape(-1, x.shape[-1]), self._matrix)
        return product.view(*x.shape[:-1], self._num_outputs)


class _PackedExperts(nn.Module):
    def __init__(self, experts: Any, backend: CpuBackend, precision: Precision) -> None:
        super().__init__()
        self._backend = backend
        self._gate_up = [
            backend.pack([_converted(half, precision) for half in weight.chunk(2)], gated=True)
            for weight in experts.gate_up_proj
        ]
        self._down = [backend.pack([_converted(weight, precision)]) for weight in experts.down_proj]

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`chosen` and `weights` are the router's experts for each token, and their weights."""
        out = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            tokens, places = (chosen == expert).nonzero(as_tuple=True)
            gated = self._backend.multiply(x[tokens], self._gate_up[expert])
            result = self._backend.multiply(gated, self._down[expert])
            out.index_add_(0, tokens, result * weights[tokens, places, None])
        return out


def _converted(weight: Tensor, precision: Precision) -> Any:
    """Quantises if that is wanted, but keeps the type, since some modules stay in float32."""
    return precision._replace(dtype=weight.dtype).convert(weight)


def _is_linear(module: nn.Module) -> bool:
    """A subclass does not count, since it may compute something else."""
    return type(module) is nn.Linear or type(module) is Conv1D


def _is_router(name: str) -> bool:
    return "rout" in name or name == "gate"


def _are_plain_experts(module: nn.Module) -> bool:
    """Returns whether `module` holds stacked SwiGLU experts, with no bias and no clamp."""
    return (
        type(module).__name__.startswith(("Qwen", "DeepseekV3", "Mixtral"))
        and {name for name, _ in module.named_parameters()} == {"gate_up_proj", "down_proj"}
        and "silu" in type(getattr(module, "act_fn", None)).__name__.lower()
    )


def _packed(module: nn.Module, backend: CpuBackend, precision: Precision) -> nn.Module:
    """Returns `module` with its matrices packed, and everything else in float32."""
    if _is_linear(module):
        return _PackedLinear(module, backend, precision)
    if _are_plain_experts(module):
        return _PackedExperts(module, backend, precision)
    if type(module) is nn.Embedding:
        module.register_forward_hook(_widen_rows)  # the table may be large, so it stays as stored
        return module

    for name, child in module.named_children():
        if _is_router(name):  # a router's weight may be read directly
            child.float()
        else:
            setattr(module, name, _packed(child, backend, precision))
    for name, parameter in list(module.named_parameters(recurse=False)):
        if parameter.is_floating_point():
            setattr(module, name, nn.Parameter(parameter.float(), requires_grad=False))
    for name, buffer in list(module.named_buffers(recurse=False)):
        if buffer.is_floating_point():
            setattr(module, name, buffer.float())
    return module


def _widen_rows(module: nn.Module, inputs: object, rows: Tensor) -> Tensor:
    return rows.float()


def _round(module: nn.Module, precision: Precision) -> None:
    """Gives matrices the values that quantising would, since transformers' layers hold floats."""
    for name, weight in list(module.named_parameters(recurse=False)):
        if weight.dim() > 1:
            rounded = rounded_values(module, weight, precision).to(weight.dtype)
            setattr(module, name, nn.Parameter(rounded, requires_grad=False))


def _rounded(weight: Tensor, precision: Precision) -> Tensor:
    values: Tensor = _converted(weight.flatten(0, -2), precision).dequantize()
    return values.float().reshape(weight.shape)
