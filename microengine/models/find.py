"""Finds the files that a model's name stands for."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path

import httpx2

from ..errors import ModelLoadError
from ..weights import peft_files
from ..weights.files import ModelFiles
from ..weights.folder import (
    CONFIG_FILE,
    SINGLE_WEIGHT_FILE,
    WEIGHT_INDEX_FILE,
    FolderFiles,
    fetch_small_files,
)
from ..weights.gguf import choice
from ..weights.gguf.config import check_architecture
from ..weights.gguf.files import GgufFiles
from ..weights.gguf.header import parse_header, read_header, starts_as_gguf
from ..weights.gguf.metadata import Metadata
from ..weights.hub import Repository, SizeCheck
from .registry import GGUF_ARCHITECTURES

_log = logging.getLogger(__name__)

_FindBase = Callable[[str, str | None], ModelFiles] | None  # None where no adapter may stand


def find_files(
    model: str, revision: str | None = None, check_size: SizeCheck | None = None
) -> ModelFiles:
    """`model` is a GGUF file, a folder or a hub name. The last two may end in `:Q4_K_M`.

    They may also be a PEFT adapter, which stands for its base with the adapter applied.
    """
    return _find(model, revision, check_size, takes_adapter=True)


def _find(
    model: str, revision: str | None, check_size: SizeCheck | None, takes_adapter: bool
) -> ModelFiles:
    find_base = (
        functools.partial(_find, check_size=check_size, takes_adapter=False)
        if takes_adapter
        else None
    )
    place = model
    tag = None
    if ":" in Path(model).name and not Path(model).expanduser().exists():
        place, _, tag = model.rpartition(":")
    path = Path(place).expanduser()
    if path.exists() and revision is not None:
        kind = "a folder" if path.is_dir() else "a file"
        message = f"revision={revision!r} applies to hub models, but {place} is {kind}"
        raise ModelLoadError(message, "revision")

    if path.is_dir():
        return _in_folder(place, path, tag, find_base)
    if path.is_file() and tag is None:
        if choice.is_gguf(path.name) or starts_as_gguf(path):
            return GgufFiles(path, GGUF_ARCHITECTURES)
        message = f"{model} is a file: give the folder that holds it and config.json"
        raise ModelLoadError(message, "model")
    repository = Repository(place, revision, check_size=check_size)
    if tag is not None:
        return GgufFiles(_fetch_gguf(repository, tag), GGUF_ARCHITECTURES)
    if choice.is_gguf(model):
        message = f"there is no file {model} (name a GGUF file on the hub as owner/repo:Q4_K_M)"
        raise ModelLoadError(message, "model")
    for name in (CONFIG_FILE, peft_files.CONFIG_FILE):
        if repository.may_have_moved:
            repository.pin(name)
    folder = peft_files.cached_adapter(repository) or fetch_small_files(repository)
    return _model_or_adapter(model, folder, repository, find_base)


def _in_folder(name: str, folder: Path, tag: str | None, find_base: _FindBase) -> ModelFiles:
    if tag is not None:
        file = choice.choose(name, _gguf_names(folder), tag)
        peft_files.refuse_beside_weights(name, _names_in(folder), file)
        return GgufFiles(folder / file, GGUF_ARCHITECTURES)
    models = choice.models_among(_names_in(folder))
    if len(models) == 1 and not any(folder.glob("*.safetensors")):
        _, file = models.popitem()
        peft_files.refuse_beside_weights(name, _names_in(folder), file)
        return GgufFiles(folder / file, GGUF_ARCHITECTURES)
    return _model_or_adapter(name, folder, None, find_base)


def _model_or_adapter(
    name: str, folder: Path, repository: Repository | None, find_base: _FindBase
) -> ModelFiles:
    files = repository.known_files(folder) if repository else _names_in(folder)
    if peft_files.CONFIG_FILE not in files:
        return FolderFiles(name, folder, repository)
    if weights := _model_weights(folder, files):
        peft_files.refuse_beside_weights(name, files, weights)
    if find_base is None:
        raise ModelLoadError(f"{name} is itself an adapter", "model")

    if repository:
        repository.revision = folder.name  # the commit of the other files
    peft_files.fetch_adapter(name, repository or folder)
    base, revision = peft_files.base_of(name, folder)
    try:
        return peft_files.AdaptedFiles(find_base(base, revision), folder)
    except ModelLoadError as error:
        raise ModelLoadError(f"cannot open the base of {name}: {error}", "model") from error


def _model_weights(folder: Path, files: list[str]) -> str | None:
    """Returns the name of a file at the folder's top that stands for a whole model's weights."""
    for file in (SINGLE_WEIGHT_FILE, WEIGHT_INDEX_FILE):
        if file in files:
            return file
    models = choice.models_among(file for file in files if "/" not in file)
    return next((file for file in models.values() if not _is_gguf_adapter(folder / file)), None)


def _is_gguf_adapter(path: Path) -> bool:
    """llama.cpp's converter leaves its copy of an adapter in the adapter's folder."""
    if not (path.is_file() and starts_as_gguf(path)):
        return False
    return read_header(path).values.get("general.type") == "adapter"


def _fetch_gguf(repository: Repository, tag: str) -> Path:
    """Downloads one model's parts alone, unless they are all in the cache."""
    cached, is_sure = _cached_gguf(repository, tag)
    if cached and is_sure and not repository.may_have_moved:
        return cached
    try:
        sizes = repository.file_sizes()
    except ModelLoadError as error:
        if not (cached and is_sure):
            raise
        _log.warning("taking the cached %s: %s", cached.name, error)
        return cached

    name = choice.choose(repository.name, sizes, tag)
    peft_files.refuse_beside_weights(repository.name, sizes, name)
    parts = choice.parts_of(name)
    _check_remote_header(repository, parts[0], sizes.get(parts[0], 0))
    repository.begin_weights(parts, bits=16 if "f16" in tag.lower() else None)
    return repository.download(parts) / name


def _cached_gguf(repository: Repository, tag: str) -> tuple[Path | None, bool]:
    """Returns a tag's file if all its parts are cached, and whether the hub would choose it too."""
    folder = repository.cached_folder()
    if folder is None:
        return None, False
    listing = repository.cached_listing(folder)
    models = choice.models_among(listing or _gguf_names(folder))
    files = [models[name] for name in choice.with_tag(models, tag)]
    if len(files) != 1 or not all((folder / part).is_file() for part in choice.parts_of(files[0])):
        return None, False
    peft_files.refuse_beside_weights(repository.name, repository.known_files(folder), files[0])
    return folder / files[0], bool(listing) or f"UD-{tag}".upper() not in files[0].upper()


def _check_remote_header(repository: Repository, name: str, size: int) -> None:
    path = Path(repository.name, name)
    try:
        header = parse_header(path, repository.remote_bytes(name, size))
    except (httpx2.HTTPError, OSError):  # the download will say what is wrong
        return
    check_architecture(Metadata(path, header.values), GGUF_ARCHITECTURES)


def _names_in(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("*")]


def _gguf_names(folder: Path) -> list[str]:
    """A large model's parts are often in a folder of their own."""
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    return [path.relative_to(folder).as_posix() for path in paths if choice.is_gguf(path.name)]
