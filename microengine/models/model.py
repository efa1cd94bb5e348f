"""What the worker asks of a model, whether it is native or runs on the transformers backend."""

import abc
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from torch import Tensor

from microengine_kernels import Backend

from ..core.batch import Batch, InputFormat
from ..weights.loader import Inventory
from ..weights.precision import Precision
from .cache import Caches, CacheSpec
from .collectives import Collectives

# Takes a batch, and returns the logits of its output rows. They are valid until the next call.
Forward = Callable[[Batch], Tensor]


class ReferenceLogits(NamedTuple):
    """A text, and the logits that the model's own plain forward pass gave it."""

    token_ids: list[int]
    logits: Tensor


class Model(abc.ABC):
    """Weights and a forward pass. It declares the caches that it needs, and owns none."""

    path: Literal["native", "transformers"]  # only a native model can be replayed from graphs
    backend: Backend
    precision: Precision
    collectives: Collectives
    weight_bytes: int
    cache_specs: Sequence[CacheSpec]
    input_format: InputFormat
    expectation: ReferenceLogits | None = None  # for an untested family, which must meet it at load
    has_mapped_tables: bool = False  # which the host reads from their files in each step
    inventory: Inventory | None = None  # of a native model's weights

    @abc.abstractmethod
    def bind(self, caches: Caches) -> Forward:
        """Returns the forward pass over `caches`, which has an entry for each of `cache_specs`."""
