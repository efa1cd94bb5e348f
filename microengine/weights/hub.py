"""Finds a model's files, in a folder or on the HuggingFace hub."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from ..errors import ModelLoadError, one_line

_CONFIG_FILE = "config.json"
_SINGLE_WEIGHT_FILE = "model.safetensors"
_WEIGHT_INDEX_FILE = "model.safetensors.index.json"
_TOKENIZER_FILES = ["tokenizer.json", "tokenizer.model", "vocab.json"]
_SMALL_FILE_PATTERNS = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_PICKLE_SUFFIXES = {".bin", ".pt", ".pth"}


def read_json(path: Path) -> dict[str, Any]:
    """Returns the object in one of a model's JSON files."""
    try:
        content = json.loads(path.read_bytes())  # from bytes, so that json finds the encoding
    except (OSError, ValueError) as error:
        raise ModelLoadError(f"cannot read {path}: {one_line(error)}", "model") from error
    if not isinstance(content, dict):
        raise ModelLoadError(f"{path} must hold a JSON object", "model")
    return content


def quantised(model: str, kind: str) -> ModelLoadError:
    """Returns the error that refuses a quantised checkpoint."""
    return ModelLoadError(
        f"{model} is a {kind} checkpoint, and quantised checkpoints are not supported: "
        "use the original bfloat16, float16 or float32 safetensors",
        "model",
    )


class ModelFiles:
    """The files of one model, which are downloaded into `folder` if they are on the hub.

    The weights are fetched apart from the rest, so that a model can be refused before they are.
    A hub model that is already downloaded is used as it is, with no network call.
    """

    def __init__(self, model: str, revision: str | None) -> None:
        self._model = model
        self._revision = revision

        path = Path(model).expanduser()
        if path.suffix.lower() == ".gguf":
            raise quantised(model, "GGUF")
        if path.is_file():
            message = f"{model} is a file: give the folder that holds it and config.json"
            raise ModelLoadError(message, "model")
        if path.is_dir() and revision is not None:
            message = f"revision={revision!r} applies to hub models, but {model} is a folder"
            raise ModelLoadError(message, "revision")

        self._on_hub = not path.is_dir()
        if self._on_hub:
            self.folder = self._cached_folder() or self._download(_SMALL_FILE_PATTERNS)
        else:
            self.folder = path
        self._require(_CONFIG_FILE)

    def require_tokenizer(self) -> None:
        """Raises if there are no tokenizer files, since transformers would make an empty one."""
        if not _has_tokenizer(self.folder):
            raise self._missing_file_error("tokenizer.json")

    def fetch_weights(self) -> list[Path]:
        """Returns the paths of the safetensors files, after downloading any that are missing."""
        names = _weight_file_names(self.folder)
        if self._on_hub and not _has_all(self.folder, names):
            self._revision = self.folder.name  # the commit that the other files came from
            self._download(names)

        for name in names:
            self._require(name)
        return [self.folder / name for name in names]

    def _cached_folder(self) -> Path | None:
        """Returns the model's folder in the hub's cache, if the whole model is there."""
        try:
            config = huggingface_hub.try_to_load_from_cache(
                self._model, _CONFIG_FILE, revision=self._revision
            )
        except hub_errors.HFValidationError:
            return None
        if not isinstance(config, str):
            return None

        folder = Path(config).parent
        if _has_tokenizer(folder) and _has_all(folder, _weight_file_names(folder)):
            return folder
        return None

    def _download(self, patterns: list[str]) -> Path:
        """Downloads the top-level files that match, and returns the folder that holds them."""
        try:
            folder = huggingface_hub.snapshot_download(
                self._model, revision=self._revision, allow_patterns=patterns, ignore_patterns="*/*"
            )
        except Exception as error:  # the client passes on whatever HTTP or the disk raises
            raise self._download_error(error) from error
        return Path(folder)

    def _download_error(self, error: Exception) -> ModelLoadError:
        param = "model"
        match error:
            case hub_errors.HFValidationError():
                problem = "is neither a folder nor a hub name"
            case hub_errors.GatedRepoError():
                problem = (
                    f"is gated: accept its terms at https://huggingface.co/{self._model}, "
                    "then run `hf auth login` or set HF_TOKEN"
                )
            case hub_errors.RevisionNotFoundError():
                problem = f"has no revision {self._revision!r}"
                param = "revision"
            case hub_errors.RepositoryNotFoundError():
                problem = "was not found as a folder or on the hub (a private one needs HF_TOKEN)"
            case _:
                reason = one_line(error.__cause__ or error)
                problem = f"is not a folder and could not be downloaded: {reason}"
        return ModelLoadError(f"model {self._model!r} {problem}", param)

    def _require(self, name: str) -> None:
        if not (self.folder / name).is_file():
            raise self._missing_file_error(name)

    def _missing_file_error(self, name: str) -> ModelLoadError:
        """Returns the error for a missing file. It names the weights' format if that is why."""
        if self._on_hub:
            try:
                api = huggingface_hub.HfApi()
                present = api.list_repo_files(self._model, revision=self._revision)
            except Exception as error:  # as in _download
                message = f"{self._model} has no {name} here, and the hub failed: {one_line(error)}"
                return ModelLoadError(message, "model")
        else:
            present = [path.name for path in self.folder.glob("*")]

        suffixes = {Path(file).suffix.lower() for file in present}
        if ".safetensors" not in suffixes:
            if ".gguf" in suffixes:
                return quantised(self._model, "GGUF")
            if suffixes & _PICKLE_SUFFIXES:
                message = f"{self._model} has only pickled weights; safetensors are required"
                return ModelLoadError(message, "model")
        return ModelLoadError(f"{self._model} has no {name}", "model")


def _weight_file_names(folder: Path) -> list[str]:
    """Returns the names of the safetensors files that the model should have."""
    index = folder / _WEIGHT_INDEX_FILE
    if (folder / _SINGLE_WEIGHT_FILE).is_file() or not index.is_file():
        return [_SINGLE_WEIGHT_FILE]

    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelLoadError(f"{index} has no weight_map", "model")
    return sorted({str(name) for name in weight_map.values()})


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _TOKENIZER_FILES)


def _has_all(folder: Path, names: list[str]) -> bool:
    return all((folder / name).is_file() for name in names)
