"""Runs a transformers model's own forward pass, which an untested family is held to at load.

It computes in float32, on the weights as the engine rounds them, so that what is left of a
difference is this backend's doing. It uses neither our attention nor our matrix kernels.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from microengine_kernels import Backend

from ...weights.precision import Precision
from ..model import ReferenceLogits
from .packing import quantized_modules, rounded_values

_NUM_TOKENS = 24


def plain_forward_pass(
    pretrained: Any, vocab_size: int, backend: Backend, precision: Precision
) -> ReferenceLogits:
    """Returns the logits of a random text, and leaves the model as it was."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(vocab_size, (1, _NUM_TOKENS), generator=generator)
    quantized = set(quantized_modules(pretrained, backend, precision))

    with contextlib.ExitStack() as hooks:
        for part in _parts(pretrained):
            widening = _Widening(part, quantized, precision)
            hooks.enter_context(part[0].register_forward_pre_hook(widening.apply))
            hooks.enter_context(part[0].register_forward_hook(widening.undo, always_call=True))
        logits = pretrained(input_ids=ids, use_cache=False).logits
    return ReferenceLogits(ids[0].tolist(), logits[0].float())


def _parts(module: nn.Module) -> Iterator[list[nn.Module]]:
    """Yields the modules that are widened together, starting with the one that runs the others.

    A layer is widened whole, since its code may read a weight without calling its module.
    """
    if isinstance(module, nn.ModuleList):
        for layer in module:
            yield list(layer.modules())
        return
    yield [module]
    for child in module.children():
        yield from _parts(child)


class _Widening:
    """Gives modules float32 tensors only while they run, since all at once may not fit."""

    def __init__(
        self, modules: Iterable[nn.Module], quantized: set[nn.Module], precision: Precision
    ) -> None:
        self._modules = modules
        self._quantized = quantized
        self._precision = precision
        self._originals = contextlib.ExitStack()

    def apply(self, *_: object) -> None:
        for module in self._modules:
            for name, weight in list(module.named_parameters(recurse=False)):
                if module in self._quantized and weight.dim() > 1:
                    values = rounded_values(module, weight, self._precision)
                elif weight.is_floating_point():
                    values = weight.float()
                else:
                    continue
                self._swap(module, name, nn.Parameter(values, requires_grad=False))
            for name, buffer in list(module.named_buffers(recurse=False)):
                if buffer.is_floating_point():
                    self._swap(module, name, buffer.float())

    def undo(self, *_: object) -> None:
        self._originals.close()

    def _swap(self, module: nn.Module, name: str, tensor: torch.Tensor) -> None:
        self._originals.callback(setattr, module, name, getattr(module, name))
        setattr(module, name, tensor)
