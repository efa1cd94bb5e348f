"""Checks new weights against a loaded model, and writes them over the old ones."""

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from ..errors import InvalidInputError
from ..models.model import Model
from ..models.weight_map import TABLES, WeightMap, is_stack_in_memory

_LONGEST_NAME = 200


class Weights:
    """The weights of a decoder and any MTP head, on one rank."""

    def __init__(self, models: Sequence[Model]) -> None:
        self.models = models
        self._answers: dict[str, bool] = {}
        for model in models:
            if model.inventory:
                self._answers |= model.inventory.answers

    def require_writable(self) -> None:
        model = self.models[0]
        if model.inventory is None:
            refuse("a model that runs on transformers' modules cannot take new weights")
        if model.has_mapped_tables:
            refuse("a model whose n-gram table stays in its file cannot take new weights")
        if model.precision.scheme or model.precision.as_stored:
            refuse("a model from GGUF or quantised files cannot take new weights")

    def as_loaded(self) -> WeightMap:
        return WeightMap(self.models, lambda name: self._answers.get(name, False))

    def map_for(self, names: Collection[str]) -> WeightMap:
        """Returns the map that knows the most of these names. Experts have several layouts."""
        layouts = [
            lambda name: self._answers.get(name, False),
            names.__contains__,
            is_stack_in_memory,
        ]
        maps = []
        for has in layouts:
            maps.append(WeightMap(self.models, has))
            if maps[-1].shapes.keys() >= set(names):
                break
        return max(maps, key=lambda weight_map: len(weight_map.shapes.keys() & names))

    def checked(self, tensors: Mapping[str, Tensor], *, whole: bool) -> dict[str, Tensor]:
        """Returns the tensors to write, once it is sure that all of them can be.

        A `whole` checkpoint must have all that the decoder reads, and may have more.
        """
        weight_map = self.map_for(tensors)
        if whole:
            _require_all(weight_map, tensors)
            tensors = {name: each for name, each in tensors.items() if name in weight_map.shapes}
        for name, tensor in tensors.items():
            _check(weight_map, name, tensor)

        kept = dict(tensors)
        if all(name in kept for name in TABLES) and _is_tied(weight_map):
            embedding, head = (kept[name] for name in TABLES)
            if not embedding.is_set_to(head) and not torch.equal(embedding, head.to(embedding)):
                refuse(f"{TABLES[0]} and {TABLES[1]} differ, but this model ties them")
            del kept[TABLES[1]]
        return kept

    def write(self, weight_map: WeightMap, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Writes checked tensors. Each matrix is done with before the next is asked for."""
        small = {}
        for name, tensor in tensors:
            if name not in weight_map.destinations:
                small[name] = tensor
                continue
            for destination in weight_map.destinations[name]:
                destination.fill(tensor)
        if small:
            for write in weight_map.again_with(small).small_writes:
                write()


def refuse(problem: str) -> NoReturn:
    raise InvalidInputError(f"{problem}; no weight was changed", "weights")


def _is_tied(weight_map: WeightMap) -> bool:
    embedding, head = TABLES
    return weight_map.destinations[embedding] is weight_map.destinations[head]


def _require_all(weight_map: WeightMap, names: Collection[str]) -> None:
    missing = weight_map.of_decoder.difference(names)
    if _is_tied(weight_map) and not missing.issuperset(TABLES):
        missing.difference_update(TABLES)
    if missing:
        refuse(
            f"the checkpoint lacks {len(missing)} of the model's tensors, such as {min(missing)}"
        )


def _check(weight_map: WeightMap, name: str, tensor: Tensor) -> None:
    if name not in weight_map.shapes:
        nearest = difflib.get_close_matches(name[:_LONGEST_NAME], weight_map.shapes, n=1)
        hint = f" (the nearest is {nearest[0]})" if nearest else ""
        refuse(f"the model's decoder has no tensor {name[:_LONGEST_NAME]!r}{hint}")
    if tensor.shape != weight_map.shapes[name]:
        refuse(f"{name} has shape {list(tensor.shape)}, and not {list(weight_map.shapes[name])}")
    extremes = torch.stack(tensor.aminmax())
    if not extremes.isfinite().all():
        refuse(f"{name} has values that are not finite")
    dtype = weight_map.precision.dtype
    if not extremes.to(dtype).isfinite().all():
        largest = extremes.abs().max().item()
        refuse(f"{name} has a value of size {largest:.3g}, which overflows the model's {dtype}")
    if name in weight_map.constants and tensor.item() != weight_map.constants[name]:
        refuse(f"{name} is built into the forward pass, and must stay {weight_map.constants[name]}")
