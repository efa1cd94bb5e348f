"""An adapter's files as PEFT saves them, and the model that is such an adapter on its base."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ..errors import ModelLoadError, one_line
from ..text.tokenizer import load_pretrained
from .files import Json, ModelFiles, read_json
from .folder import (
    GENERATION_FILE,
    PICKLE_SUFFIXES,
    SMALL_FILE_PATTERNS,
    TEMPLATE_FILE,
    TEXT_SETTINGS_FILES,
    TOKENIZER_SETTINGS_FILE,
    has_tokenizer,
)
from .hub import Repository
from .mapped_table import MappedTable
from .precision import Precision
from .safetensors import SafetensorsSource
from .source import Source, Stored

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILE = "adapter_model.safetensors"
EMBEDDING = "embed_tokens"
HEAD = "lm_head"
# The name of a tensor that belongs to either of those, and is no factor of a linear layer.
TABLE_PART = re.compile(
    rf"base_model\.model\.(.+\.)?(?P<table>{EMBEDDING}|{HEAD})"
    r"(\.token_adapter|\.base_layer|\.modules_to_save(\.default)?)*"
    r"\.(?P<part>weight|trainable_tokens_delta|lora_embedding_[AB])(\.default)?"
)
# These may lie beside an adapter. PEFT's own download leaves them out.
_TEMPLATE_FILES = [TEMPLATE_FILE, TOKENIZER_SETTINGS_FILE]
_COMPANIONS = [GENERATION_FILE, "tokenizer.json", *_TEMPLATE_FILES]


def is_adapter(folder: Path) -> bool:
    return (folder / CONFIG_FILE).is_file()


def refuse_beside_weights(name: str, files: Collection[str], weights: str) -> None:
    """Refuses a model's `weights` if `files` hold an adapter, which they may or may not include."""
    if CONFIG_FILE in files and any(file.startswith("adapter_model.") for file in files):
        raise ModelLoadError(
            f"{name} is ambiguous: it has both {weights} and a PEFT adapter. If the adapter is "
            "merged into those weights, load a copy without the adapter's files. If it is not, "
            "move them to a folder of their own, and give that in lora_modules",
            "model",
        )


def find_adapter(place: str) -> Path:
    """Returns the folder of an adapter, given that or a hub name. It has both of PEFT's files."""
    try:
        path = Path(place).expanduser()
        exists = path.exists()
    except (OSError, RuntimeError) as error:  # such as a name that is too long, or an unknown user
        raise ModelLoadError(f"cannot read {place}: {one_line(error)}", "model") from error
    if not exists:
        return fetch_adapter(place, Repository(place, revision=None, noun="adapter"))
    if not path.is_dir():
        message = f"{place} is a file: give the folder that holds {CONFIG_FILE}"
        raise ModelLoadError(message, "model")
    return fetch_adapter(place, path)


def cached_adapter(repository: Repository) -> Path | None:
    """Returns the folder of an adapter in the hub's cache, completed so that it can be a model."""
    config = repository.cached(CONFIG_FILE)
    if config is None:
        return None
    repository.complete(config.parent, TEXT_SETTINGS_FILES, expected=_COMPANIONS)
    return config.parent


def fetch_adapter(name: str, place: Path | Repository) -> Path:
    """Downloads an adapter unless it is in the hub's cache, and checks that it has both files."""
    if isinstance(place, Path):
        folder = place
    elif (config := place.cached(CONFIG_FILE)) and place.cached(WEIGHT_FILE):
        folder = config.parent
        place.complete(folder, _TEMPLATE_FILES, expected=_TEMPLATE_FILES)
    else:
        folder = place.download_top_level([*SMALL_FILE_PATTERNS, WEIGHT_FILE])

    if not is_adapter(folder):
        raise ModelLoadError(f"{name} has no {CONFIG_FILE}, so it is no PEFT adapter", "model")
    if not (folder / WEIGHT_FILE).is_file():
        problem = f"has no {WEIGHT_FILE}"
        present = folder.iterdir() if isinstance(place, Path) else map(Path, place.file_names())
        if any(f.stem == "adapter_model" and f.suffix in PICKLE_SUFFIXES for f in present):
            problem = "has only pickled weights; safetensors are required"
        raise ModelLoadError(f"the adapter {name} {problem}", "model")
    return folder


def base_of(name: str, folder: Path) -> tuple[str, str | None]:
    """Returns the name and the revision of the model that an adapter was trained on."""
    config = read_json(folder / CONFIG_FILE)
    base = config.get("base_model_name_or_path")
    revision = config.get("revision")
    if not base or not isinstance(base, str) or not isinstance(revision, str | None):
        raise ModelLoadError(
            f"the adapter {name} has no valid base_model_name_or_path and revision: "
            "give its base as the model, and the adapter in lora_modules",
            "model",
        )
    return base, None if Path(base).expanduser().exists() else revision


class AdaptedFiles(ModelFiles):
    """A base model's files, with any tokenizer, template and defaults of its adapter's in place."""

    def __init__(self, base: ModelFiles, lora_folder: Path) -> None:
        self.base = base
        self.lora_folder: Path = lora_folder
        self.folder = base.folder
        self.config_name = base.config_name
        self.is_readable_by_transformers = base.is_readable_by_transformers
        self.generation_path = base.generation_path
        if (lora_folder / GENERATION_FILE).is_file():
            self.generation_path = lora_folder / GENERATION_FILE

    def config(self) -> Json:
        config = dict(self.base.config())
        if (size := self._own_vocabulary()) and "text_config" in config:
            config["text_config"] = config["text_config"] | {"vocab_size": size}
        elif size:
            config["vocab_size"] = size
        return config

    def generation_config(self) -> Json:
        if self.generation_path == self.base.generation_path:
            return self.base.generation_config()
        return read_json(self.generation_path)

    def load_tokenizer(self, config: Any) -> Any:
        if has_tokenizer(self.lora_folder):
            tokenizer = load_pretrained(self.lora_folder, config)
            if not tokenizer.chat_template:
                tokenizer.chat_template = self.base.load_tokenizer(config).chat_template
            return tokenizer
        tokenizer = self.base.load_tokenizer(config)
        tokenizer.chat_template = self.own_chat_template() or tokenizer.chat_template
        return tokenizer

    def own_chat_template(self) -> str | None:
        """Returns the template in the adapter's folder, if it has one."""
        path = self.lora_folder / TEMPLATE_FILE
        try:
            return path.read_text(encoding="utf-8-sig") if path.is_file() else None
        except (OSError, ValueError) as error:
            raise ModelLoadError(f"cannot read {path}: {one_line(error)}", "model") from error

    def fetch_weights(self) -> list[Path]:
        own = [self.lora_folder / WEIGHT_FILE] if self._own_vocabulary() else []
        return [*self.base.fetch_weights(), *own]

    def open_weights(self) -> Source:
        source = self.base.open_weights()
        if self._own_vocabulary():
            return _WithTables(source, self.lora_folder, self._base_vocabulary())
        return source

    def _base_vocabulary(self) -> int:
        config = self.base.config()
        return int(config.get("text_config", config).get("vocab_size", 0))

    def _own_vocabulary(self) -> int | None:
        """Returns the adapter's number of tokens, if it has resized the model's tables."""
        try:
            saved, names = _saved_tables(self.lora_folder)
        except ModelLoadError:  # reading the adapter will say why
            return None
        sizes = {saved.entry(name).shape[0] for name in names.values()} - {self._base_vocabulary()}
        return max(sizes, default=None)


def _saved_tables(folder: Path) -> tuple[SafetensorsSource, dict[str, str]]:
    """Returns an adapter's file, and its names for whole tables by the model's names for them."""
    saved = SafetensorsSource([folder / WEIGHT_FILE])
    ours = {EMBEDDING: f"model.{EMBEDDING}.weight", HEAD: f"{HEAD}.weight"}
    matches = filter(None, map(TABLE_PART.fullmatch, saved.entries))
    return saved, {ours[each["table"]]: each[0] for each in matches if each["part"] == "weight"}


class _WithTables(Source):
    """A model's tensors, with an adapter's embedding and output layer in place of its own."""

    def __init__(self, base: Source, folder: Path, base_vocabulary: int) -> None:
        self._base = base
        self._base_vocabulary = base_vocabulary
        self._saved, self._names = _saved_tables(folder)
        self.dtype = base.dtype
        self.quantization = base.quantization
        self.mixes_types = base.mixes_types

    def __contains__(self, name: str) -> bool:
        return name in self._names or name in self._base

    def check(self, name: str, shape: Sequence[int]) -> None:
        if name not in self._names:
            return self._base.check(name, shape)
        if name in self._base:  # so that it counts as used
            self._base.check(name, [self._base_vocabulary, *shape[1:]])
        return self._saved.check(self._names[name], shape)

    def read(self, name: str, shape: Sequence[int]) -> Stored:
        if name in self._names:
            return self._saved.read(self._names[name], shape)
        return self._base.read(name, shape)

    def integers(self, name: str, count: int) -> list[int]:
        return self._base.integers(name, count)

    def mapped_table(self, name: str, width: int) -> MappedTable:
        return self._base.mapped_table(name, width)

    def bytes_in_memory(self, precision: Precision) -> int:
        return self._base.bytes_in_memory(precision)

    def check_num_layers(self, prefix: str, count: int) -> None:
        self._base.check_num_layers(prefix, count)

    def check_all_are_used(self) -> None:
        self._base.check_all_are_used()
