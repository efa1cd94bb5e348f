"""Reads safetensors one tensor at a time, so that a checkpoint is never in memory twice."""

import contextlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import ModelLoadError, one_line
from .precision import Precision
from .source import Source, Stored

FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
# A multimodal checkpoint keeps its decoder one level down.
_PLAIN_PREFIXES = {
    "model.text_model.": "model.",
    "model.language_model.": "model.",
    "language_model.": "",
    "thinker.": "",
}
# These mark an MTP head that is stored as one more layer, as DeepSeek's and GLM's are.
_MTP_MODULES = ("eh_proj.", "enorm.", "hnorm.")


class Entry(NamedTuple):
    """What a file's header says about one tensor."""

    path: Path
    stored_name: str
    type: str  # by the format's own names, such as BF16
    shape: list[int]
    part: tuple[int, slice] | None = None  # of the stored tensor, if it is one expert's rows


class SafetensorsSource(Source):
    """The named tensors of a checkpoint's safetensors files."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._folder = paths[0].parent
        self.entries = {plain_name(entry.stored_name): entry for entry in _entries(paths)}
        self._elements: Counter[str] = Counter()  # by stored type
        for entry in self.entries.values():
            self._elements[entry.type] += math.prod(entry.shape)
        self.dtype = FLOAT_TYPES[max(FLOAT_TYPES, key=self._elements.__getitem__)]

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def check(self, name: str, shape: Sequence[int]) -> None:
        self.expect(name, list(FLOAT_TYPES), shape)

    def read(self, name: str, shape: Sequence[int]) -> Stored:
        self.check(name, shape)
        return self.load(name)

    def bytes_in_memory(self, precision: Precision) -> int:
        total = 0.0
        for kind, count in self._elements.items():
            if kind in FLOAT_TYPES:
                total += count * precision.bytes_per_weight(FLOAT_TYPES[kind])
            else:  # codes, which are packed into words or bytes
                total += count * (4 if kind == "I32" else 1)
        return int(total)

    def check_num_layers(self, prefix: str, count: int) -> None:
        leaves = defaultdict(list)  # of the layers past the last, by their index
        for name in self.entries:
            match = re.fullmatch(rf"{re.escape(prefix)}\.([0-9]+)\.(.+)", name)
            if match and int(match[1]) >= count:
                leaves[int(match[1])].append(match[2])
        for index, own in sorted(leaves.items()):
            if not any(leaf.startswith(_MTP_MODULES) for leaf in own):
                problem = f"is in no layer of the model: config.json gives {prefix} only {count}"
                raise self.fault(f"{prefix}.{index}.{min(own)}", problem)

    def check_nothing_is_quantized(self) -> None:
        for name, entry in self.entries.items():
            if name.endswith("weight") and entry.type not in FLOAT_TYPES:
                kind = "FP8" if entry.type.startswith("F8") else entry.type
                raise self.fault(name, f"is {kind}, but config.json has no quantization_config")

    def entry(self, name: str) -> Entry:
        if name not in self.entries:
            raise ModelLoadError(f"the checkpoint in {self._folder} has no tensor {name}", "model")
        return self.entries[name]

    def expect(self, name: str, types: Sequence[str], shape: Sequence[int]) -> None:
        """Refuses a stored tensor unless it has one of these types, and this shape."""
        entry = self.entry(name)
        if entry.type not in types:
            raise self.fault(name, f"has type {entry.type}, but must be {' or '.join(types)}")
        if entry.shape != list(shape):
            raise self.fault(
                name, f"has shape {entry.shape}, but config.json implies {list(shape)}"
            )

    def load(self, name: str) -> Tensor:
        """Returns a stored tensor. It has a mapping of its own, which goes when the tensor does."""
        entry = self.entry(name)
        with _open(entry.path) as file:
            tensor: Tensor = file.get_tensor(entry.stored_name)
        return tensor if entry.part is None else tensor[entry.part]

    def fault(self, name: str, problem: str) -> ModelLoadError:
        return ModelLoadError(f"{name} in {self._folder} {problem}", "model")


def _entries(paths: Sequence[Path]) -> Iterator[Entry]:
    for path in paths:
        with _open(path) as file:
            for name in file.keys():  # noqa: SIM118 - it is not a dict
                header = file.get_slice(name)
                yield Entry(path, name, header.get_dtype(), header.get_shape())


def plain_name(stored_name: str) -> str:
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
