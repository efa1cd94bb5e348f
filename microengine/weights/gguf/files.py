"""A model that is one GGUF file, or one that is split into several."""

from pathlib import Path
from typing import Any

from ...errors import ModelLoadError
from ..files import Json, ModelFiles
from ..source import Source
from .choice import parts_of
from .config import Architectures, read_config
from .header import Header, TensorInfo, damaged, read_header
from .metadata import Metadata
from .sampling import read_sampling
from .source import GgufSource
from .vocabulary import GgufVocabulary

_MOST_PARTS = 99_999


class GgufFiles(ModelFiles):
    """`path` is that of any part."""

    config_name = "metadata"
    is_readable_by_transformers = False

    def __init__(self, path: Path, architectures: Architectures) -> None:
        self.folder = path.parent
        self._paths = [path.with_name(name) for name in parts_of(path.name)]
        self.generation_path = self._paths[0]
        headers = [read_header(_existing(part)) for part in self._paths]
        self._metadata = Metadata(self._paths[0], headers[0].values)
        self._tensors = self._join(headers)
        self._config = read_config(self._metadata, self._tensors, architectures)
        self._vocabulary = GgufVocabulary(self._metadata)
        if not self._tensors:
            raise ModelLoadError(f"{path} holds no tensors", "model")

    def config(self) -> Json:
        return self._config

    def generation_config(self) -> Json:
        return read_sampling(self._metadata) | {
            "eos_token_id": self._vocabulary.stop_token_ids(),
            "suppress_tokens": self._vocabulary.suppressed_ids(),
        }

    def load_tokenizer(self, config: Any) -> Any:
        return self._vocabulary.tokenizer()

    def fetch_weights(self) -> list[Path]:
        return self._paths

    def open_weights(self) -> Source:
        return GgufSource(self._tensors, self._config)

    def _join(self, headers: list[Header]) -> dict[str, TensorInfo]:
        file = self._metadata
        num_parts = max(1, file.integer("split.count", _MOST_PARTS, default=1, least=0))
        if num_parts != len(headers):
            ending = f"-00001-of-{num_parts:05}.gguf"
            raise file.fault("split.count", f"is {num_parts}, so its name must end like {ending}")

        tensors: dict[str, TensorInfo] = {}
        for tensor in (tensor for header in headers for tensor in header.tensors):
            if tensor.name in tensors:
                raise damaged(tensor.path, f"there are two tensors named {tensor.name[:80]!r}")
            tensors[tensor.name] = tensor
        return tensors


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise ModelLoadError(f"{path} is missing, and it is a part of the model", "model")
    return path
