"""What an engine asks of the processes that share its model."""

from typing import Any

from torch import Tensor

from ...errors import describe
from ...models.collectives import Collectives
from ..batch import Batch


class Ranks:
    """Keeps a split model's ranks in step, and ends them. This base class is one rank alone."""

    collectives = Collectives()

    @property
    def failure(self) -> str | None:
        """Why the ranks can take no more steps, if that is so."""
        return None

    def announce(self, runner_index: int, batch: Batch) -> None:
        """Tells the other ranks to run `batch` on the model (index 0) or its MTP head (1)."""

    def broadcast(self, command: bytes) -> None:
        """Sends the other ranks a command to apply between steps."""

    def share(self, tensor: Tensor) -> Tensor:
        """Returns the first rank's tensor, on every rank. The others give one of its shape."""
        return tensor

    def note_graphs(self, forward_pass: Any) -> None:
        """Takes note of a `ForwardPass` whose graphs must be dropped before the ranks end."""

    def step_failed(self, error: BaseException) -> str:
        """Takes note of a step that raised, and returns what to tell its requests."""
        return describe(error)

    def close(self) -> None:
        """Ends the other ranks."""
