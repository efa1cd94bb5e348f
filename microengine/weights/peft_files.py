"""An adapter's files as PEFT saves them, and the model that is such an adapter on its base."""

from collections.abc import Collection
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
from .source import Source

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILE = "adapter_model.safetensors"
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
        return self.base.config()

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
        return self.base.fetch_weights()

    def open_weights(self) -> Source:
        return self.base.open_weights()
