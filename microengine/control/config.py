"""Refuses new weights whose config describes another computation than the loaded model's.

Two configs agree if their family makes the same decoder of them. So a setting that no layer reads
may differ, and so may the spelling of one.
"""

import copy
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

from ..errors import ModelLoadError
from ..models.checkpoint import Checkpoint, _describe, _read_config
from ..models.families.positions import longrope_context, use_long_factors
from ..weights.folder import CONFIG_FILE, FolderFiles
from .weights import refuse


def require_same_config(loaded: Checkpoint, folder: Path) -> None:
    """Checks a folder's config.json, if it has one."""
    if not (folder / CONFIG_FILE).is_file():
        return
    old, _, _ = _read_config(loaded.name, loaded.files)
    try:
        new, _, _ = _read_config(str(folder), FolderFiles(str(folder), folder))
    except ModelLoadError as error:
        refuse(str(error))
    if _decoder_of(new) == _decoder_of(old):
        return

    differences = "; ".join(_differences(old, new)) or "several settings together"
    refuse(f"{folder / CONFIG_FILE} differs from the loaded model's config: {differences}")


def _differences(old: PreTrainedConfig, new: PreTrainedConfig) -> Iterator[str]:
    """Names each setting that would change the decoder by itself."""
    if new.model_type != old.model_type:
        yield f"model_type is {new.model_type!r}, and not {old.model_type!r}"
        return
    decoder = _decoder_of(old)
    for path, before, after in _changed_settings(old, new):
        changed = copy.deepcopy(old)
        holder = functools.reduce(lambda outer, key: _settings(outer)[key], path[:-1], changed)
        _settings(holder)[path[-1]] = after
        if _decoder_of(changed) != decoder:
            yield f"{'.'.join(path)} is {after!r:.80}, and not {before!r:.80}"


def _changed_settings(
    old: Any, new: Any, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Any, Any]]:
    if all(isinstance(each, dict | PreTrainedConfig) for each in (old, new)):
        before = _settings(old)
        after = _settings(new)
        for key in before | after:
            yield from _changed_settings(before.get(key), after.get(key), (*path, key))
    elif old != new:
        yield path, old, new


def _settings(holder: Any) -> dict[str, Any]:
    return holder if isinstance(holder, dict) else vars(holder)


def _decoder_of(config: PreTrainedConfig) -> object:
    """Returns None for a config that the native layers cannot run."""
    try:
        specs = [_describe(config)]
        if longrope_context(config.get_text_config()):
            stretched = copy.deepcopy(config)
            use_long_factors(stretched.get_text_config())
            specs.append(_describe(stretched))
    except Exception:  # a family, and transformers under it, raise many unrelated types
        return None
    # The longest context changes no token, and an MTP head only drafts.
    return _comparable([spec._replace(max_positions=0, mtp=None) for spec in specs])


def _comparable(value: Any) -> object:
    """Partial functions, RoPEs and tensors do not compare by value, so they become lists."""
    if isinstance(value, functools.partial):
        return _comparable([value.func, value.args, sorted(value.keywords.items())])
    if dataclasses.is_dataclass(value):
        return _comparable([getattr(value, field.name) for field in dataclasses.fields(value)])
    if isinstance(value, Tensor):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [_comparable(each) for each in value]
    return value
