"""Checks new weights against a loaded model, and writes them over the old ones."""

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from ..errors import InvalidInputError
from ..models.model import Model
from .survey import TABLES, Survey

_LONGEST_NAME = 200


class Weights:
    """The weights of a decoder and any MTP head, on one rank."""

    def __init__(self, models: Sequence[Model]) -> None:
        self._models = models
        self._answers: dict[str, bool] = {}
        for model in models:
            if model.inventory:
                self._answers |= model.inventory.answers

    def require_writable(self) -> None:
        model = self._models[0]
        if model.inventory is None:
            refuse("a model that runs on transformers' modules cannot take new weights")
        if model.precision.scheme or model.precision.as_stored:
            refuse("a model from GGUF or quantised files cannot take new weights")

    def as_loaded(self) -> Survey:
        return Survey(self._models, lambda name: self._answers.get(name, False))

    def survey_for(self, names: Collection[str]) -> Survey:
        """Returns the survey that knows the most of these names. Experts have several layouts."""
        layouts = [
            lambda name: self._answers.get(name, False),
            names.__contains__,
            lambda name: name.endswith(".gate_up_proj"),  # as transformers keeps them in memory
        ]
        surveys = []
        for has in layouts:
            surveys.append(Survey(self._models, has))
            if surveys[-1].shapes.keys() >= set(names):
                break
        return max(surveys, key=lambda survey: len(survey.shapes.keys() & names))

    def checked(self, tensors: Mapping[str, Tensor], *, whole: bool) -> dict[str, Tensor]:
        """Returns the tensors to write, once it is sure that all of them can be.

        A `whole` checkpoint must have all that the decoder reads, and may have more.
        """
        survey = self.survey_for(tensors)
        if whole:
            _require_all(survey, tensors)
            tensors = {name: each for name, each in tensors.items() if name in survey.shapes}
        for name, tensor in tensors.items():
            _check(survey, name, tensor)

        kept = dict(tensors)
        if all(name in kept for name in TABLES) and _is_tied(survey):
            embedding, head = (kept[name] for name in TABLES)
            if not embedding.is_set_to(head) and not torch.equal(embedding, head.to(embedding)):
                refuse(f"{TABLES[0]} and {TABLES[1]} differ, but this model ties them")
            del kept[TABLES[1]]
        return kept

    def write(self, survey: Survey, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Writes checked tensors. Each matrix is done with before the next is asked for."""
        small = {}
        for name, tensor in tensors:
            if name not in survey.places:
                small[name] = tensor
                continue
            for place in survey.places[name]:
                place.fill(tensor)
        if small:
            for write in survey.again_with(small).small_writes:
                write()


def refuse(problem: str) -> NoReturn:
    raise InvalidInputError(f"{problem}; no weight was changed", "weights")


def _is_tied(survey: Survey) -> bool:
    embedding, head = TABLES
    return survey.places[embedding] is survey.places[head]


def _require_all(survey: Survey, names: Collection[str]) -> None:
    missing = survey.of_decoder.difference(names)
    if _is_tied(survey) and not missing.issuperset(TABLES):
        missing.difference_update(TABLES)
    if missing:
        refuse(
            f"the checkpoint lacks {len(missing)} of the model's tensors, such as {min(missing)}"
        )


def _check(survey: Survey, name: str, tensor: Tensor) -> None:
    if name not in survey.shapes:
        nearest = difflib.get_close_matches(name[:_LONGEST_NAME], survey.shapes, n=1)
        hint = f" (the nearest is {nearest[0]})" if nearest else ""
        refuse(f"the model's decoder has no tensor {name[:_LONGEST_NAME]!r}{hint}")
    if tensor.shape != survey.shapes[name]:
        refuse(f"{name} has shape {list(tensor.shape)}, and not {list(survey.shapes[name])}")
    extremes = torch.stack(tensor.aminmax())
    if not extremes.isfinite().all():
        refuse(f"{name} has values that are not finite")
    dtype = survey.precision.dtype
    if not extremes.to(dtype).isfinite().all():
        largest = extremes.abs().max().item()
        refuse(f"{name} has a value of size {largest:.3g}, which overflows the model's {dtype}")
    if name in survey.constants and tensor.item() != survey.constants[name]:
        refuse(f"{name} is built into the forward pass, and must stay {survey.constants[name]}")
