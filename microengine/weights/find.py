"""Finds the files that a model's name stands for."""

from pathlib import Path

from ..errors import ModelLoadError
from .files import ModelFiles
from .folder import FolderFiles
from .gguf import choice
from .gguf.files import GgufFiles
from .gguf.header import starts_as_gguf
from .hub import Repository


def find_files(model: str, revision: str | None = None) -> ModelFiles:
    """`model` is a GGUF file, a folder or a hub name. The last two may end in `:Q4_K_M`."""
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
        return _in_folder(place, path, tag)
    if path.is_file() and tag is None:
        if choice.is_gguf(path.name) or starts_as_gguf(path):
            return GgufFiles(path)
        message = f"{model} is a file: give the folder that holds it and config.json"
        raise ModelLoadError(message, "model")
    if tag is not None:
        return GgufFiles(_fetch_gguf(Repository(place, revision), tag))
    if choice.is_gguf(model):
        message = f"there is no file {model} (name a GGUF file on the hub as owner/repo:Q4_K_M)"
        raise ModelLoadError(message, "model")
    return FolderFiles(model, Repository(model, revision))


def _in_folder(name: str, folder: Path, tag: str | None) -> ModelFiles:
    if tag is not None:
        return GgufFiles(folder / choice.choose(name, _gguf_names(folder), tag))
    models = choice.models_among(path.name for path in folder.glob("*"))
    if len(models) == 1 and not any(folder.glob("*.safetensors")):
        return GgufFiles(folder / models.popitem()[1])
    return FolderFiles(name, folder)


def _fetch_gguf(repository: Repository, tag: str) -> Path:
    """Downloads one model's parts alone, unless they are all in the cache."""
    if folder := repository.cached_folder():
        models = choice.models_among(_gguf_names(folder))
        files = [models[name] for name in choice.with_tag(models, tag)]
        if len(files) == 1 and all((folder / part).is_file() for part in choice.parts_of(files[0])):
            return folder / files[0]

    name = choice.choose(repository.name, repository.file_names(), tag)
    return repository.download(choice.parts_of(name)) / name


def _gguf_names(folder: Path) -> list[str]:
    """A large model's parts are often in a folder of their own."""
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    return [path.relative_to(folder).as_posix() for path in paths if choice.is_gguf(path.name)]
