"""Runs the `logits_processors` of a batch."""

import inspect
from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import one_line
from .params import LogitsProcessor
from .rows import Draw


def _takes_prompt(hook: LogitsProcessor) -> bool:
    try:
        inspect.signature(hook).bind(None, None)
    except TypeError:
        return True
    return False


def run_hooks(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """A float32 copy as the hooks left it. A hook that fails blanks its own row, and its state says why."""
    logits = logits.to(torch.float32, copy=True)
    for row, (state, _) in zip(logits, draws, strict=True):
        for hook in state.params.logits_processors or ():
            try:
                prompt = [list(state.prompt_token_ids)] if _takes_prompt(hook) else []
                result = hook(*prompt, list(state.output), row)
                if result is not None:
                    if not isinstance(result, Tensor) or result.shape != row.shape:
                        raise TypeError(
                            f"it must return a tensor of shape {tuple(row.shape)}, or None"
                        )
                    row.copy_(result.detach())
            except Exception as error:
                state.error = (
                    f"a logits processor failed: {type(error).__name__}: {one_line(error)}"
                )
                row.fill_(torch.nan)
                break
    return logits
