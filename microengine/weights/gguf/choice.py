"""Chooses one model among the GGUF files of a folder or a repository."""

import os
import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from ...errors import ModelLoadError

_ENDING = re.compile(r"(?:-(\d{5})-of-(\d{5}))?(\.gguf)$", re.IGNORECASE)
# These hold an encoder, a draft model or an importance matrix, and no model.
_COMPANION = re.compile(r"^(mmproj|imatrix|(mtp|dflash|eagle3|dspark)-)", re.IGNORECASE)
# So do these, as llama.cpp sees them. But some publishers name every model so.
_LIKELY_COMPANION = re.compile(r"mmproj|imatrix|(mtp|dflash|eagle3|dspark)-")


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def parts_of(name: str) -> list[str]:
    """Returns the names of all the files of a model, given that of any one."""
    match = _ENDING.search(name)
    if match is None or match[2] is None:
        return [name]
    numbers = range(1, max(int(match[2]), 1) + 1)
    return [f"{name[: match.start()]}-{number:05}-of-{match[2]}{match[3]}" for number in numbers]


def models_among(names: Iterable[str]) -> dict[str, str]:
    """Returns one file of each model, by the model's name: the file's, without its ending."""
    files = [name for name in names if is_gguf(name)]
    files = [name for name in files if not _COMPANION.search(PurePosixPath(name).name)]
    models = [name for name in files if not _LIKELY_COMPANION.search(PurePosixPath(name).name)]
    # A model that is there both whole and in parts is taken whole.
    return {_ENDING.sub("", name): name for name in sorted(models or files, key=len, reverse=True)}


def with_tag(models: dict[str, str], tag: str) -> list[str]:
    """Returns the names that end with a tag, or else hold it. Q4_K_M goes before UD-Q4_K_M."""
    starts: dict[str, str] = {}
    for after in ("$", "[-.]"):
        pattern = re.compile(rf"(^|[-._/]){re.escape(_ENDING.sub('', tag))}{after}", re.IGNORECASE)
        starts = starts or {n: n[: match.start()] for n in models if (match := pattern.search(n))}
    shared = os.path.commonprefix(list(starts.values()))  # noqa: RUF071 - these are not paths
    return [name for name, start in starts.items() if start == shared] or list(starts)


def choose(place: str, names: Iterable[str], tag: str) -> str:
    """Returns a file of the one model at `place` that has this tag."""
    models = models_among(names)
    matching = with_tag(models, tag)
    if len(matching) == 1:
        return models[matching[0]]
    if not models:
        raise ModelLoadError(
            f"{place} has no GGUF file, so the tag {tag!r} does not apply", "model"
        )
    problem = "several GGUF files" if matching else "no GGUF file"
    raise ModelLoadError(
        f"{place} has {problem} for {tag!r}: {how_to_choose(place, models)}", "model"
    )


def how_to_choose(place: str, models: Iterable[str]) -> str:
    names = sorted(PurePosixPath(name).name for name in models)
    shared = os.path.commonprefix(names)  # noqa: RUF071 - these are not paths
    shared = re.sub(r"[^-.]*$", "", shared)  # up to a tag's start
    tags = ", ".join(name.removeprefix(shared) for name in names)
    return f"give {place}:TAG, where TAG is one of {tags}"
