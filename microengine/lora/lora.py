"""An adapter in memory, and the share of it that one rank applies."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from microengine_kernels.loras import LoraChange, LoraTerm

from ..models.decoder import Decoder
from ..models.weight_map import TABLES, Destination, WeightMap

LinearWeights = dict[str, list[Destination]]


class Update(NamedTuple):
    """Adds `scale * up @ down` to the weight of one linear layer."""

    down: Tensor  # [rank, inputs], which PEFT calls A
    up: Tensor  # [outputs, rank], which PEFT calls B
    scale: float


class Lora:
    """An adapter that has been checked against a model, with whole tensors on the host."""

    def __init__(self, updates: Mapping[str, Update]) -> None:
        """`updates` go by the names of the weights that they change."""
        self.updates = dict(sorted(updates.items()))
        self.digest = hashlib.sha256(self.to_bytes()).digest()

    def to_bytes(self) -> bytes:
        tensors = {}
        for name, update in self.updates.items():
            tensors[f"{name}/down"] = update.down
            tensors[f"{name}/up"] = update.up
            tensors[f"{name}/scale"] = torch.tensor(update.scale, dtype=torch.float32, device="cpu")
        return safetensors.torch.save(tensors)

    @classmethod
    def from_bytes(cls, content: bytes) -> "Lora":
        tensors = safetensors.torch.load(content)
        updates = {}
        for name in {key.rpartition("/")[0] for key in tensors}:
            updates[name] = Update(
                down=tensors[f"{name}/down"],
                up=tensors[f"{name}/up"],
                scale=tensors[f"{name}/scale"].item(),
            )
        return cls(updates)

    def changes_to(self, model: Decoder) -> list[LoraChange]:
        """Cuts each update as its weight was cut, for this rank and for the fused matrices.

        A rank that has some of a matrix's inputs takes those of `down`. Its terms then add up over
        the ranks just as its products do.
        """
        changes: dict[int, LoraChange] = {}  # by the id of the matrix
        weights = linear_weights(model)
        for name, update in self.updates.items():
            for destination in weights[name]:
                term = LoraTerm(
                    first_channel=destination.first_channel,
                    down=update.down[:, destination.part.columns],
                    up=update.up[destination.part.rows],
                    scale=update.scale,
                )
                matrix = destination.target.packed
                changes.setdefault(id(matrix), LoraChange(matrix, terms=[])).terms.append(term)
        return list(changes.values())


def linear_weights(model: Decoder) -> LinearWeights:
    """Returns where each weight that `Ops.linear` multiplies by went. LoRA can change those."""
    assert model.inventory
    answers = model.inventory.answers
    destinations = WeightMap([model], lambda name: answers.get(name, False)).destinations
    embedding, _ = TABLES
    return {
        name: places
        for name, places in destinations.items()
        if name != embedding and places[0].target.place_in_stack is None
    }
