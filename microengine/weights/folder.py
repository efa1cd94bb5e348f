"""A model as transformers saves it: config.json, a tokenizer's files, and safetensors."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import ModelLoadError
from ..text.tokenizer import load_pretrained
from .files import Json, ModelFiles, read_json
from .gguf.choice import how_to_choose, models_among
from .hub import Repository
from .safetensors import FLOAT_TYPES, SafetensorsSource
from .schemes.config import read_scheme
from .schemes.source import QuantizedSource
from .source import Source

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
SINGLE_WEIGHT_FILE = "model.safetensors"
WEIGHT_INDEX_FILE = "model.safetensors.index.json"
_TOKENIZER_FILES = [["tokenizer.json"], ["tokenizer.model"], ["vocab.json", "merges.txt"]]
TOKENIZER_SETTINGS_FILE = "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"
_OLD_TEMPLATE_FILE = "chat_template.json"
_PROCESSOR_FILES = ["processor_config.json", "preprocessor_config.json", _OLD_TEMPLATE_FILE]
SCHEME_FILES = ["hf_quant_config.json", "quantize_config.json", "quant_config.json"]
_MEDIA_KEYS = {"vision_config", "audio_config", "thinker_config"}
# A model may load without one of these, but not as its authors meant it to.
TEXT_SETTINGS_FILES = [
    GENERATION_FILE,
    "tokenizer.json",
    TOKENIZER_SETTINGS_FILE,
    "special_tokens_map.json",
    "added_tokens.json",
    TEMPLATE_FILE,
]
_SETTINGS_FILES = [
    *TEXT_SETTINGS_FILES,
    *_PROCESSOR_FILES,
    "video_preprocessor_config.json",
    *SCHEME_FILES,
]
_MOST_TABLE_BYTES = 2  # of each weight, in a published table that stays in its file
SMALL_FILE_PATTERNS = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
PICKLE_SUFFIXES = {".bin", ".pt", ".pth"}


class FolderFiles(ModelFiles):
    """A hub model has its small files in `folder`, and gets its weights from `repository`."""

    config_name = CONFIG_FILE

    def __init__(self, model: str, folder: Path, repository: Repository | None = None) -> None:
        self._model = model
        self._repository = repository
        self.folder = folder
        self.generation_path = self.folder / GENERATION_FILE

        self._require(CONFIG_FILE)
        self._config = read_json(self.folder / CONFIG_FILE)
        self._scheme = read_scheme(model, self.folder, self._config)
        self.is_readable_by_transformers = self._scheme is None

    def config(self) -> Json:
        """Leaves the scheme out, so that transformers loads any encoders as plain ones."""
        return {key: value for key, value in self._config.items() if key != "quantization_config"}

    def generation_config(self) -> Json:
        return read_json(self.generation_path) if self.generation_path.is_file() else {}

    def load_tokenizer(self, config: Any) -> Any:
        return load_pretrained(self.folder, config)

    def fetch_weights(self) -> list[Path]:
        if not has_tokenizer(self.folder):  # transformers would make an empty one
            raise self._missing_file_error("tokenizer.json")
        names = weight_file_names(self.folder)
        if self._repository and not _has_all(self.folder, names):
            self._repository.revision = self.folder.name  # the commit of the other files
            self._repository.begin_weights(
                names, self._bits(), self.mapped_weights * _MOST_TABLE_BYTES
            )
            self._repository.download_top_level(names)

        for name in names:
            self._require(name)
        return [self.folder / name for name in names]

    def open_weights(self) -> Source:
        if self._scheme:
            return QuantizedSource(self.fetch_weights(), self._scheme)
        source = SafetensorsSource(self.fetch_weights())
        source.check_nothing_is_quantized()
        return source

    def _bits(self) -> int | None:
        declared = self._config.get("dtype") or self._config.get("torch_dtype")
        return None if self._scheme else 32 if declared == "float32" else 16

    def _require(self, name: str) -> None:
        if not (self.folder / name).is_file():
            raise self._missing_file_error(name)

    def _missing_file_error(self, name: str) -> ModelLoadError:
        """Returns the error for a missing file. It names the weights' format if that is why."""
        present = [path.name for path in self.folder.glob("*")]
        if self._repository:
            present = self._repository.file_names()

        suffixes = {Path(file).suffix.lower() for file in present}
        problem = f"has no {name}"
        if ".safetensors" not in suffixes:
            if models := models_among(present):
                problem = f"holds GGUF files: {how_to_choose(self._model, models)}"
            elif suffixes & PICKLE_SUFFIXES:
                problem = "has only pickled weights; safetensors are required"
        return ModelLoadError(f"{self._model} {problem}", "model")


def fetch_small_files(repository: Repository) -> Path:
    """Returns a hub model's folder. One that is whole in the cache needs no network call."""
    if folder := _whole_in_cache(repository):
        return folder
    repository.pin(CONFIG_FILE)
    return repository.download_top_level(SMALL_FILE_PATTERNS)


def _whole_in_cache(repository: Repository) -> Path | None:
    config = repository.cached(CONFIG_FILE)
    if config is None:
        return None
    folder = config.parent
    if not has_tokenizer(folder) or not _has_all(folder, weight_file_names(folder)):
        return None
    repository.complete(folder, _SETTINGS_FILES, expected=_expected_files(folder))
    return folder


def _expected_files(folder: Path) -> Iterator[str]:
    """Yields the files that a model like this usually has. Each is fetched before the next."""
    yield from (GENERATION_FILE, "tokenizer.json", TOKENIZER_SETTINGS_FILE)
    for name in (TEMPLATE_FILE, _OLD_TEMPLATE_FILE):
        if not _has_chat_template(folder):
            yield name
    config = read_json(folder / CONFIG_FILE)
    if config.keys() & _MEDIA_KEYS:
        yield from _PROCESSOR_FILES
    if not config.get("quantization_config") and _has_quantized_weights(folder):
        yield from SCHEME_FILES


def _has_quantized_weights(folder: Path) -> bool:
    source = SafetensorsSource([folder / name for name in weight_file_names(folder)])
    return any(
        name.endswith("weight") and entry.type not in FLOAT_TYPES
        for name, entry in source.entries.items()
    )


def _has_chat_template(folder: Path) -> bool:
    settings = folder / TOKENIZER_SETTINGS_FILE
    if any(folder.glob("chat_template.*")):
        return True
    return settings.is_file() and "chat_template" in read_json(settings)


def weight_file_names(folder: Path) -> list[str]:
    """Returns the names of the safetensors files that the model should have."""
    index = folder / WEIGHT_INDEX_FILE
    if not index.is_file():
        return [SINGLE_WEIGHT_FILE]

    weight_map = read_json(index).get("weight_map")
    names = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
    # An index that does not list that file was left by an earlier save.
    if (folder / SINGLE_WEIGHT_FILE).is_file() and SINGLE_WEIGHT_FILE not in names:
        return [SINGLE_WEIGHT_FILE]
    if not names:
        raise ModelLoadError(f"{index} has no weight_map", "model")
    return names


def has_tokenizer(folder: Path) -> bool:
    return any(_has_all(folder, names) for names in _TOKENIZER_FILES)


def _has_all(folder: Path, names: list[str]) -> bool:
    return all((folder / name).is_file() for name in names)
