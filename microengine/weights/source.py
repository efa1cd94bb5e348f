"""What the loader asks of a checkpoint, whatever its files look like."""

import abc
from collections.abc import Sequence

import torch
from torch import Tensor

from microengine_kernels.blocks import BlockWeight

from ..errors import ModelLoadError
from .mapped_table import MappedTable
from .precision import Precision

MAPPED = ".ngram_embedding"
Stored = Tensor | BlockWeight


class Source(abc.ABC):
    """A checkpoint's tensors, by the names that transformers has for them."""

    dtype: torch.dtype  # that the model computes in, unless the user chooses another
    quantization: str | None = None  # the name of the scheme that it is stored in
    mixes_types: bool = False  # whether each dense matrix has its type for a reason

    @abc.abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abc.abstractmethod
    def check(self, name: str, shape: Sequence[int]) -> None:
        """Refuses a tensor that is missing, or has another shape or an unknown type."""

    @abc.abstractmethod
    def read(self, name: str, shape: Sequence[int]) -> Stored:
        """Checks a tensor, and returns it with the values that are stored."""

    @abc.abstractmethod
    def bytes_in_memory(self, precision: Precision) -> int:
        """Returns about how much room all the tensors will take."""

    def mapped_table(self, name: str, width: int) -> MappedTable:
        """Opens the embedding `name`, which ends in `MAPPED`, without reading it."""
        raise ModelLoadError(f"{name} can only be read from a file", "model")

    def integers(self, name: str, count: int) -> list[int]:
        """Returns some of the numbers by which rows of such a table are found."""
        raise ModelLoadError(f"{name} can only be read from a file", "model")

    def check_num_layers(self, prefix: str, count: int) -> None:  # noqa: B027 - GGUF checks them all
        """Refuses a layer under `prefix` beyond the first `count`, unless it is an MTP head."""

    def check_all_are_used(self) -> None:  # noqa: B027 - most formats may hold other things too
        """Refuses a tensor that the model has not asked for, if that would make it run wrongly."""
