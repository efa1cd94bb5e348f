"""An adapter in memory, and the share of it that one rank applies."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from microengine_kernels.loras import LoraChange, LoraTerm, OwnEmbeddings

from ..models.decoder import Decoder
from ..models.weight_map import TABLES, Destination, WeightMap, is_stack_in_memory

LinearWeights = dict[str, list[Destination]]


class Update(NamedTuple):
    """Adds `scale * up @ down` to the weight of one linear layer, or to each of a stack's."""

    down: Tensor  # [rank, inputs], which PEFT calls A
    up: Tensor  # [outputs, rank], which PEFT calls B
    scale: float


class TokenRows(NamedTuple):
    """Some tokens' rows of the embedding or of the output layer."""

    token_ids: Tensor
    rows: Tensor


class Lora:
    """An adapter that has been checked against a model, with whole tensors on the host."""

    def __init__(self, updates: Mapping[str, Update], embeddings: TokenRows | None = None) -> None:
        """`updates` go by the names of the weights that they change."""
        self.updates = dict(sorted(updates.items()))
        self.embeddings = embeddings
        self.digest = hashlib.sha256(self.to_bytes()).digest()

    def to_bytes(self) -> bytes:
        tensors = dict(self.embeddings._asdict()) if self.embeddings else {}
        for name, update in self.updates.items():
            tensors[f"{name}/down"] = update.down.contiguous()
            tensors[f"{name}/up"] = update.up.contiguous()
            tensors[f"{name}/scale"] = torch.tensor(update.scale, dtype=torch.float32, device="cpu")
        return safetensors.torch.save(tensors)

    @classmethod
    def from_bytes(cls, content: bytes) -> "Lora":
        tensors = safetensors.torch.load(content)
        embeddings = TokenRows(*map(tensors.pop, TokenRows._fields)) if "rows" in tensors else None
        updates = {}
        for name in {key.rpartition("/")[0] for key in tensors}:
            updates[name] = Update(
                down=tensors[f"{name}/down"],
                up=tensors[f"{name}/up"],
                scale=tensors[f"{name}/scale"].item(),
            )
        return cls(updates, embeddings)

    def changes_to(self, model: Decoder) -> list[LoraChange]:
        """Cuts each update as its weight was cut, for this rank and for the fused matrices.

        A rank that has some of a matrix's inputs takes those of `down`. Its terms then add up over
        the ranks just as its products do.
        """
        changes: dict[tuple[int, int | None], LoraChange] = {}  # by the matrix's id, and the expert
        weights = linear_weights(model)
        for name, update in self.updates.items():
            for destination in weights[name]:
                part = destination.part
                down, up = update.down, update.up
                if part.expert is not None:
                    down, up = down[part.expert], up[part.expert]
                term = LoraTerm(
                    destination.first_channel, down[:, part.columns], up[part.rows], update.scale
                )
                _, matrix, expert = destination.target
                change = LoraChange(matrix, terms=[], expert=expert)
                changes.setdefault((id(matrix), expert), change).terms.append(term)
        return list(changes.values())

    def embeddings_for(self, model: Decoder) -> OwnEmbeddings | None:
        """Returns the rows of this rank's tokens, unless there are none."""
        if self.embeddings is None:
            return None
        shard = model.collectives.shard
        vocab_size = model.spec.vocab_size
        local_ids = shard.local_ids(self.embeddings.token_ids, vocab_size)
        is_own = local_ids < shard.tokens_per_rank(vocab_size)
        if not is_own.any():
            return None
        places = local_ids.new_full([shard.tokens_per_rank(vocab_size) + 1], -1)
        places[local_ids[is_own]] = torch.arange(int(is_own.sum()), device="cpu")
        rows = model.backend.pack([self.embeddings.rows[is_own]])
        return OwnEmbeddings(model.embedding, places.to(model.backend.device, torch.int32), rows)


def linear_weights(model: Decoder) -> LinearWeights:
    """Returns where each weight that LoRA can change went.

    Experts are there under their stored names, and as the stacks that transformers makes of them.
    """
    assert model.inventory
    answers = model.inventory.answers
    destinations = WeightMap([model], lambda name: answers.get(name, False)).destinations
    if any(places[0].target.place_in_stack is not None for places in destinations.values()):
        destinations = WeightMap([model], is_stack_in_memory).destinations | destinations
    embedding, _ = TABLES
    return {name: places for name, places in destinations.items() if name != embedding}
