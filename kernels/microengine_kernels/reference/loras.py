"""LoRA adapters as row-major tensors, and their terms in plain torch."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..loras import Factors, LoraTable, LoraTerm
from .matrices import RowMatrix, in_turn


class ReferencePartLoras:
    """Implements `PartLoras`."""

    rank_padding = 1

    def __init__(self, part: RowMatrix) -> None:
        self._part = part
        self._by_entry: dict[int, Factors] = {}

    def put(self, entry: int, terms: Sequence[LoraTerm], slot: int) -> bool:
        stored = self._part.stored
        factors = Factors.join(terms, len(stored), self.rank_padding)
        if self._part.gated:
            factors = factors._replace(up=in_turn(factors.up))
        self._by_entry[entry] = factors.to(stored.device, self._part.dtype)
        return False

    def clear(self, entry: int) -> None:
        self._by_entry.pop(entry, None)

    def add_terms(self, products: Tensor, x: Tensor, slots: Tensor, used: Iterable[int]) -> Tensor:
        """Returns the products of `x` with each row's term added. `used` lists the rows' slots.

        Every adapter takes every row, since to pick rows the host would have to wait for a device.
        """
        for slot in used:
            if slot in self._by_entry:
                down, scales, up = self._by_entry[slot]
                shrunk = x.to(down.dtype) @ down.T * scales
                changed = products + shrunk.to(up.dtype) @ up.T
                products = torch.where(slots[:, None] == slot, changed, products)
        return products


class ReferenceLoras(LoraTable[ReferencePartLoras]):
    def _new_part(self, part: RowMatrix) -> ReferencePartLoras:
        return ReferencePartLoras(part)

    def _shape_of(self, part: RowMatrix) -> tuple[int, int]:
        return len(part.stored), part.inputs

    def _open_stack(self, stack: RowMatrix) -> tuple[RowMatrix, int]:
        return stack.map(lambda tensor: tensor[0]), len(stack.stored)
