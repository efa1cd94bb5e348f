"""What the engine asks of a model's files, whatever their format."""

import abc
import json
from pathlib import Path
from typing import Any

from ..errors import ModelLoadError, one_line
from .source import Source

Json = dict[str, Any]


class ModelFiles(abc.ABC):
    """The weights are fetched last, so that a model can be refused before they are."""

    folder: Path
    config_name: str  # for messages, as is the next
    generation_path: Path
    is_readable_by_transformers: bool  # whether the adapter can take its weights
    mapped_weights: int = 0  # of the tables that stay in their files
    lora_folder: Path | None = None  # of a LoRA adapter that is a part of the model

    @abc.abstractmethod
    def config(self) -> Json:
        """Returns the content of config.json, or what that would be."""

    @abc.abstractmethod
    def generation_config(self) -> Json:
        """Returns the same for generation_config.json."""

    @abc.abstractmethod
    def load_tokenizer(self, config: Any) -> Any:
        """Returns transformers' tokenizer."""

    @abc.abstractmethod
    def fetch_weights(self) -> list[Path]:
        """Returns the paths of the weights' files, after downloading any that are missing."""

    @abc.abstractmethod
    def open_weights(self) -> Source: ...


def read_json(path: Path) -> Json:
    """Returns the object in one of a model's JSON files."""
    try:
        content = json.loads(path.read_bytes())  # from bytes, so that json finds the encoding
    except (OSError, ValueError) as error:
        raise ModelLoadError(f"cannot read {path}: {one_line(error)}", "model") from error
    except RecursionError:
        raise ModelLoadError(f"cannot read {path}: it is nested too deeply", "model") from None
    if not isinstance(content, dict):
        raise ModelLoadError(f"{path} must hold a JSON object", "model")
    return content
