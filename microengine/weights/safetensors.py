"""Reads safetensors one tensor at a time, so that a checkpoint is never in memory twice."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import ModelLoadError, one_line
from .hub import quantised

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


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


class Weights:
    """`dtype` is that of the matrices, and `size` is the bytes that they will take."""

    def __init__(self, paths: list[Path], dtype: str) -> None:
        self._folder = paths[0].parent
        self._paths: dict[str, Path] = {}
        elements: Counter[str] = Counter()
        for path in paths:
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118 - not a dict
                    entry = file.get_slice(name)
                    self._paths[name] = path
                    elements[entry.get_dtype()] += math.prod(entry.get_shape())
                    if name.endswith("weight") and entry.get_dtype() not in _DTYPES:
                        stored = entry.get_dtype()
                        kind = "FP8" if stored.startswith("F8") else stored
                        raise quantised(str(self._folder), f"quantised ({kind}, in {name})")
        self.dtype: torch.dtype = (
            _DTYPES[max(_DTYPES, key=elements.__getitem__)]
            if dtype == "auto"
            else getattr(torch, dtype)
        )
        self.cache_dtype = (
            torch.float32 if dtype == "float32" else torch.float16
        )  # which stands for either 16-bit type
        # A multimodal checkpoint keeps its decoder one level down.
        self._stored_as = {
            name.replace("model.text_model.", "model.", 1): name for name in self._paths
        }
        self.size = elements.total() * self.dtype.itemsize

    def __contains__(self, name: str) -> bool:
        return name in self._stored_as

    def read(self, name: str, *shape: int) -> Tensor:
        """Vectors come in float32, which is how every op uses them."""
        if name not in self:
            raise ModelLoadError(f"the checkpoint in {self._folder} has no tensor {name}", "model")
        # Each tensor has a mapping of its own, which goes when the tensor does.
        with _open(self._paths[self._stored_as[name]]) as file:
            tensor: Tensor = file.get_tensor(self._stored_as[name])
        if tensor.shape != shape:
            raise ModelLoadError(
                f"{name} in {self._folder} has shape {list(tensor.shape)}, but config.json implies {list(shape)}",
                "model",
            )
        return tensor.to(torch.float32, copy=True) if len(shape) == 1 else tensor.to(self.dtype)
