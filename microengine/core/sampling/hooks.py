"""Runs the `logits_processors` of a batch."""

import inspect
from collections.abc import Sequence

import torch
from torch import Tensor

from ...errors import describe
from .params import LogitsProcessor
from .rows import SampledRow
from .state import SamplingState


def run_hooks(logits: Tensor, sampled: Sequence[SampledRow]) -> Tensor:
    """Returns a float32 copy of the logits, as the processors left it.

    A processor that fails blanks its own row, and its sequence's state says why.
    """
    logits = logits.to(torch.float32, copy=True)
    for row, (state, _) in zip(logits, sampled, strict=True):
        try:
            for hook in state.params.logits_processors or ():
                _run_hook(hook, state, row)
        except Exception as error:
            state.error = f"a logits processor failed: {describe(error)}"
            row.fill_(torch.nan)
    return logits


def _run_hook(hook: LogitsProcessor, state: SamplingState, row: Tensor) -> None:
    if _takes_prompt(hook):
        result = hook(list(state.prompt_token_ids), list(state.output), row)
    else:
        result = hook(list(state.output), row)
    if result is None:
        return
    if not isinstance(result, Tensor) or result.shape != row.shape:
        raise TypeError(f"it must return a tensor of shape {tuple(row.shape)}, or None")
    row.copy_(result.detach())


def _takes_prompt(hook: LogitsProcessor) -> bool:
    try:
        inspect.signature(hook).bind(None, None)
    except TypeError:
        return True
    return False
