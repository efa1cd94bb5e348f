"""What the runner asks of recorded steps. `cuda_graphs/` implements it."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from ...models.model import Forward
from ..batch import AttentionState, Batch
from ..scheduler.plan import Plan
from ..scheduler.sequence import Sequence
from .batch_builder import BatchBuilder, Padding


class Graphs(Protocol):
    def padding(self, plan: Plan[Sequence], state: AttentionState) -> Padding | None:
        """Returns the sizes of the smallest graph that can serve `plan`, if one can."""

    def replay(self, batch: Batch) -> Tensor | None:
        """Returns logits that start with the batch's, or None if it has no graph."""


RecordGraphs = Callable[[Forward, BatchBuilder], Graphs | None]
