"""Fills in tokens that the host has not seen yet."""

import torch
from torch import Tensor


def resolve_pending(token_ids: Tensor, previous: Tensor) -> Tensor:
    """Returns the ids with each placeholder `-1 - row` replaced by `previous[row]`.

    It runs on the device, so the host need not wait to see what the previous step sampled.
    """
    rows = (-1 - token_ids).clamp_(min=0)
    return torch.where(token_ids < 0, previous.index_select(0, rows), token_ids)
