"""Reads safetensors one tensor at a time, so that a checkpoint is never in memory twice."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import ModelLoadError, one_line
from .hub import quantised

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
# A multimodal checkpoint keeps its decoder one level down.
_PLAIN_PREFIXES = {
    "model.text_model.": "model.",
    "model.language_model.": "model.",
    "language_model.": "",
    "thinker.": "",
}


class _Location(NamedTuple):
    path: Path
    stored_name: str


class SafetensorsSource:
    """The named tensors of a checkpoint's safetensors files."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._folder = paths[0].parent
        self._locations: dict[str, _Location] = {}
        elements: Counter[str] = Counter()  # by stored type
        for path in paths:
            with _open(path) as file:
                for stored_name in file.keys():  # noqa: SIM118 - it is not a dict
                    entry = file.get_slice(stored_name)
                    self._refuse_quantised(stored_name, entry.get_dtype())
                    elements[entry.get_dtype()] += math.prod(entry.get_shape())
                    self._locations[_plain_name(stored_name)] = _Location(path, stored_name)
        self.num_elements = elements.total()
        self.dtype = _DTYPES[max(_DTYPES, key=elements.__getitem__)]  # that of most elements

    def __contains__(self, name: str) -> bool:
        return name in self._locations

    def read(self, name: str, shape: Sequence[int]) -> Tensor:
        """Returns a tensor as it is stored, and refuses one that is missing or of another shape."""
        if name not in self:
            raise ModelLoadError(f"the checkpoint in {self._folder} has no tensor {name}", "model")
        location = self._locations[name]
        # Each tensor has a mapping of its own, which goes when the tensor does.
        with _open(location.path) as file:
            tensor: Tensor = file.get_tensor(location.stored_name)
        if list(tensor.shape) != list(shape):
            raise ModelLoadError(
                f"{name} in {self._folder} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}",
                "model",
            )
        return tensor

    def _refuse_quantised(self, name: str, stored_type: str) -> None:
        if name.endswith("weight") and stored_type not in _DTYPES:
            kind = "FP8" if stored_type.startswith("F8") else stored_type
            raise quantised(str(self._folder), f"quantised ({kind}, in {name})")


def _plain_name(stored_name: str) -> str:
    """Returns the name that a tensor would have in a checkpoint of the decoder alone."""
    for prefix, plain in _PLAIN_PREFIXES.items():
        if stored_name.startswith(prefix):
            return plain + stored_name.removeprefix(prefix)
    return stored_name


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise ModelLoadError(
            f"{path} is truncated or damaged ({one_line(error)}): delete it and download it again",
            "model",
        ) from error
