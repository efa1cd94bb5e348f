"""Reads what a caller gives as new weights: named tensors, or a checkpoint's path."""

import os
import re
import reprlib
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..weights.digests import FileVersion
from ..weights.folder import weight_file_names
from ..weights.safetensors import FLOAT_TYPES, SafetensorsSource, plain_name
from .weights import refuse

NewWeights = str | os.PathLike[str] | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]

# What torch.compile, DDP and activation checkpointing add to the names of parameters.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)(_orig_mod|_checkpoint_wrapped_module)\.")


class Given(NamedTuple):
    tensors: dict[str, Tensor]  # by the names that a checkpoint of the decoder alone would have
    folder: Path | None = None  # if they claim to be a whole checkpoint
    files: tuple[FileVersion, ...] = ()  # that they come from


def read_given(weights: NewWeights) -> Given:
    """Copies nothing: a file's tensors are mapped, and a trainer's stay where they are."""
    if isinstance(weights, str | os.PathLike):
        path = Path(weights).expanduser()
        files = tuple(map(FileVersion.of, files_at(path)))
        source = SafetensorsSource([file.path for file in files])
        source.check_nothing_is_quantized()
        floats = [name for name, entry in source.entries.items() if entry.type in FLOAT_TYPES]
        loaded = {name: source.load(name) for name in floats}
        return Given(loaded, path if path.is_dir() else None, files)

    if not isinstance(weights, Iterable):
        refuse(f"weights must be named tensors or a path, got {reprlib.repr(weights)}")
    tensors: dict[str, Tensor] = {}
    for pair in weights.items() if isinstance(weights, Mapping) else weights:
        name, tensor = _named_tensor(pair)
        if name in tensors:
            refuse(f"{name} is given twice")
        tensors[name] = tensor
    if not tensors:
        refuse("weights holds no tensors")
    return Given(tensors)


def files_at(path: Path) -> list[Path]:
    """Returns the safetensors files of a folder, or the one file that `path` is."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        refuse(f"there is no file or folder {path}")
    if (path / "adapter_config.json").is_file():
        refuse(f"{path} holds a PEFT adapter, which is loaded as one and not as weights")
    files = [path / name for name in weight_file_names(path)]
    for file in files:
        if not file.is_file():
            refuse(f"{path} has no {file.name}")
    return files


def _named_tensor(pair: object) -> tuple[str, Tensor]:
    match pair:
        case (str(name), Tensor() as tensor):
            is_plain = type(tensor.data) is Tensor and tensor.layout == torch.strided
            if not is_plain or tensor.is_meta or tensor.dtype not in FLOAT_TYPES.values():
                refuse(f"{name} must be a whole, dense tensor of float32, bfloat16 or float16")
            return plain_name(_WRAPPERS.sub("", name)), tensor.detach()
    refuse(f"each weight must be a name and a tensor, got {reprlib.repr(pair)}")


def without_unchanged(
    tensors: dict[str, Tensor], files: Sequence[FileVersion], of_decoder: Container[str]
) -> dict[str, Tensor]:
    """Leaves out what lies outside the decoder, such as a vision tower, if it is as in `files`."""
    others = [name for name in tensors if name not in of_decoder]
    if not others or any(FileVersion.of(file.path) != file for file in files):
        return tensors
    source = SafetensorsSource([file.path for file in files])
    kept = dict(tensors)
    for name in others:
        # transformers moves some towers into `model` as it loads them.
        for stored in {name, name.removeprefix("model.")} & source.entries.keys():
            if not torch.equal(source.load(stored).to(tensors[name]), tensors[name]):
                refuse(f"{name} has changed, and only the decoder can take new weights")
            del kept[name]
    return kept
