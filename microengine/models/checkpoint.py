"""Everything a model's files declare, resolved once at load."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from ..errors import ModelLoadError
from .files import ModelFiles, read_json
from .spec import DecoderSpec, read_spec

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: PreTrainedConfig
    spec: DecoderSpec
    weight_files: list[Path]
    eos_token_ids: frozenset[int]
    sampling_defaults: dict[str, Any]


def open_checkpoint(model: str, revision: str | None) -> Checkpoint:
    files = ModelFiles(model, revision)
    raw_config = read_json(files.folder / "config.json")
    config, spec = read_spec(model, raw_config)
    files.require_tokenizer()
    generation_file = files.folder / "generation_config.json"
    generation = read_json(generation_file) if generation_file.is_file() else {}
    defaults = {key: generation[key] for key in _SAMPLING_KEYS if generation.get(key) is not None}
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    eos_token_ids = _eos_token_ids(model, raw_config) | _eos_token_ids(model, generation)
    return Checkpoint(files.folder, config, spec, files.fetch_weights(), eos_token_ids, defaults)


def _eos_token_ids(model: str, config: dict[str, Any]) -> frozenset[int]:
    declared = config.get("eos_token_id")
    ids = declared if isinstance(declared, list) else [] if declared is None else [declared]
    if not all(isinstance(token, int) for token in ids):
        raise ModelLoadError(
            f"{model} declares eos_token_id={declared!r}, which must be an id or a list of ids", "model"
        )
    return frozenset(ids)
