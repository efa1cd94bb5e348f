"""Reads safetensors one tensor at a time, so that a checkpoint is never in memory twice."""

import contextlib
import json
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
from .mapped_table import MappedTable, TablePart
from .precision import Precision
from .source import MAPPED, Source, Stored

FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
# A multimodal checkpoint keeps its decoder one level down.
_PLAIN_PREFIXES = {
    "model.text_model.": "model.",
    "model.language_model.": "model.",
    "language_model.": "",
    "thinker.": "",
    "backbone.": "model.",
}
# These are some families' own names for what others have too.
_PLAIN_MODULES = {
    "model.embeddings.": "model.embed_tokens.",
    "model.norm_f.": "model.norm.",
    "model.embedding_norm.": "model.norm.",
    ".self_attn.gate_proj.": ".self_attn.g_proj.",  # as transformers, and so PEFT, renames it
}
_TABLE_TYPES = FLOAT_TYPES | {"F8_E4M3": torch.float8_e4m3fn}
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
        for name, entry in self.entries.items():
            if MAPPED not in name:
                self._elements[entry.type] += math.prod(entry.shape)
        self.dtype = FLOAT_TYPES[max(FLOAT_TYPES, key=self._elements.__getitem__)]

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def check(self, name: str, shape: Sequence[int]) -> None:
        self.expect(name, list(FLOAT_TYPES), shape)

    def read(self, name: str, shape: Sequence[int]) -> Stored:
        self.check(name, shape)
        return self.load(name)

    def integers(self, name: str, count: int) -> list[int]:
        self.expect(name, ["I64"], [count])
        return self.load(name).tolist()

    def mapped_table(self, name: str, width: int) -> MappedTable:
        names = [f"{name}.weight"]
        if names[0] not in self.entries:  # a published table is in shards
            count = sum(each.startswith(f"{name}.shard_") for each in self.entries)
            names = [f"{name}.shard_{index}.weight" for index in range(max(count, 1))]
        entries = list(map(self.entry, names))
        kind = entries[0].type
        for each, entry in zip(names, entries, strict=True):
            self.expect(
                each,
                [kind] if kind in _TABLE_TYPES else list(_TABLE_TYPES),
                [*entry.shape[:1], width],
            )
        scale = 1.0
        if kind not in FLOAT_TYPES:
            self.expect(
                f"{name}.weight_scale",
                list(FLOAT_TYPES),
                [1] * len(self.entry(f"{name}.weight_scale").shape),
            )
            scale = self.load(f"{name}.weight_scale").item()

        starts = {path: _starts_in(path) for path in {entry.path for entry in entries}}
        parts = [
            TablePart(each.path, starts[each.path][each.stored_name], each.shape[0])
            for each in entries
        ]
        dtype = _TABLE_TYPES[kind]
        return MappedTable(
            parts, width * dtype.itemsize, lambda raw: raw.view(dtype).float() * scale
        )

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
            if name.endswith("weight") and entry.type not in FLOAT_TYPES and MAPPED not in name:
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
    name = stored_name
    for prefix, plain in _PLAIN_PREFIXES.items():
        if stored_name.startswith(prefix):
            name = plain + stored_name.removeprefix(prefix)
    for own, plain in _PLAIN_MODULES.items():
        name = name.replace(own, plain)
    return name


def _starts_in(path: Path) -> dict[str, int]:
    """Returns where each tensor starts in a file. The library checks that, and does not tell."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    return {name: 8 + size + entry["data_offsets"][0] for name, entry in header.items()}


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
