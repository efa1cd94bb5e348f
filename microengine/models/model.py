"""What the runner asks of a model, whichever path it takes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from microengine_kernels.interface import Backend, LayerCache

from ..weights.shard import Shard

Forward = Callable[[Any], Tensor]  # from a batch to its logits

MAX_STATE_DRAFTS = 16  # in one step, for a model with recurrent state


class Model:
    path: str  # for the summary
    backend: Backend
    dtype: torch.dtype
    cache_dtype: torch.dtype
    weight_bytes: int
    token_bytes: int  # of cache
    kv_cache: list[LayerCache]
    shard = Shard()
    seat_bytes = 0  # of recurrent state, for each running sequence
    graphable = False
    reads_ahead = False  # whether position p takes token p + 1, as an MTP head does
    media_width = 0  # floats for each position that a medium fills
    rope_axes = 0  # of multimodal positions, if it takes them
    expected: tuple[list[int], Tensor] | None = (
        None  # ids and their logits, for a model that must prove itself
    )

    def bind(self, num_blocks: int, block_size: int, num_seats: int) -> Forward:
        """Makes new caches, and returns the forward pass over them."""
        raise NotImplementedError
