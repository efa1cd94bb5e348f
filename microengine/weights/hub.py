"""Finds a model's files, in a folder or on the hub."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from ..errors import ModelLoadError, one_line

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_TOKENIZER_FILES = ["tokenizer.json", "tokenizer.model", "vocab.json"]
_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, so that a BOM or UTF-16 is recognised
    except (OSError, ValueError) as error:
        raise ModelLoadError(f"cannot read {path}: {one_line(error)}", "model") from error
    if not isinstance(content, dict):
        raise ModelLoadError(f"{path} must hold a JSON object", "model")
    return content


def quantised(model: str, kind: str) -> ModelLoadError:
    return ModelLoadError(
        f"{model} is a {kind} checkpoint, and quantised checkpoints are not supported: "
        "use the original bfloat16, float16 or float32 safetensors",
        "model",
    )


def _weight_names(folder: Path) -> list[str]:
    if (folder / _SINGLE_FILE).is_file() or not (folder / _INDEX_FILE).is_file():
        return [_SINGLE_FILE]
    weight_map = read_json(folder / _INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelLoadError(f"{folder / _INDEX_FILE} has no weight_map", "model")
    return sorted({str(name) for name in weight_map.values()})


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _TOKENIZER_FILES)


class ModelFiles:
    """A hub model that is already downloaded is used as it is, with no network call.

    The weights are fetched apart from the rest, so that a model can be refused before they are.
    """

    def __init__(self, model: str, revision: str | None) -> None:
        self._model, self._revision = model, revision
        path = Path(model).expanduser()
        if path.suffix.lower() == ".gguf":
            raise quantised(model, "GGUF")
        if path.is_file():
            raise ModelLoadError(
                f"{model} is a file: give the folder that holds it and config.json", "model"
            )
        self._on_hub = not path.is_dir()
        if self._on_hub:
            self.folder = self._cached() or self._download(_SMALL_FILES)
        elif revision is not None:
            raise ModelLoadError(
                f"revision={revision!r} applies to hub models, but {model} is a folder", "revision"
            )
        else:
            self.folder = path
        if not (self.folder / "config.json").is_file():
            raise self._lacks("config.json")

    def require_tokenizer(self) -> None:
        # Without these files transformers makes an empty tokenizer rather than fail.
        if not _has_tokenizer(self.folder):
            raise self._lacks("tokenizer.json")

    def fetch_weights(self) -> list[Path]:
        names = _weight_names(self.folder)
        if self._on_hub and not all((self.folder / name).is_file() for name in names):
            self._revision = self.folder.name  # the commit that the other files came from
            self._download(names)
        for name in names:
            if not (self.folder / name).is_file():
                raise self._lacks(name)
        return [self.folder / name for name in names]

    def _cached(self) -> Path | None:
        try:
            config = huggingface_hub.try_to_load_from_cache(
                self._model, "config.json", revision=self._revision
            )
        except hub_errors.HFValidationError:
            return None
        if not isinstance(config, str):
            return None
        folder = Path(config).parent
        complete = _has_tokenizer(folder) and all(
            (folder / name).is_file() for name in _weight_names(folder)
        )
        return folder if complete else None

    def _download(self, patterns: list[str]) -> Path:
        model = self._model
        try:
            return Path(
                huggingface_hub.snapshot_download(
                    model, revision=self._revision, allow_patterns=patterns, ignore_patterns="*/*"
                )
            )
        except hub_errors.HFValidationError as error:
            raise ModelLoadError(
                f"model {model!r} is neither a folder nor a hub name", "model"
            ) from error
        except hub_errors.GatedRepoError as error:
            raise ModelLoadError(
                f"model {model!r} is gated: accept its terms at https://huggingface.co/{model}, "
                "then run `hf auth login` or set HF_TOKEN",
                "model",
            ) from error
        except hub_errors.RevisionNotFoundError as error:
            raise ModelLoadError(
                f"model {model!r} has no revision {self._revision!r}", "revision"
            ) from error
        except hub_errors.RepositoryNotFoundError as error:
            raise ModelLoadError(
                f"model {model!r} was not found as a folder or on the hub (a private one needs HF_TOKEN)",
                "model",
            ) from error
        except (
            Exception
        ) as error:  # the hub client passes on whatever its HTTP library or the disk raises
            reason = one_line(error.__cause__ or error)
            raise ModelLoadError(
                f"model {model!r} is not a folder and could not be downloaded: {reason}", "model"
            ) from error

    def _lacks(self, name: str) -> ModelLoadError:
        present = [path.name for path in self.folder.glob("*")]
        if self._on_hub:
            try:
                present = huggingface_hub.HfApi().list_repo_files(
                    self._model, revision=self._revision
                )
            except Exception as error:  # as in _download
                return ModelLoadError(
                    f"{self._model} has no {name} here, and the hub failed: {one_line(error)}",
                    "model",
                )
        suffixes = {Path(file).suffix.lower() for file in present}
        if ".safetensors" not in suffixes:
            if ".gguf" in suffixes:
                return quantised(self._model, "GGUF")
            if suffixes & {".bin", ".pt", ".pth"}:
                return ModelLoadError(
                    f"{self._model} has only pickled weights; safetensors are required", "model"
                )
        return ModelLoadError(f"{self._model} has no {name}", "model")
