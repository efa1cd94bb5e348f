"""Everything a model's files declare, resolved once at load."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from ..errors import ModelLoadError
from ..weights.hub import ModelFiles, read_json
from .spec import MEDIA_KINDS, DecoderSpec, read_spec

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    config: PreTrainedConfig
    spec: DecoderSpec | None  # if the native decoder can run it
    vocab_size: int
    max_positions: int
    media_kinds: tuple[str, ...]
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
    text = getattr(config, "thinker_config", config).get_text_config()
    nested = raw_config.get("thinker_config", raw_config).get("text_config") or {}
    eos_token_ids = frozenset().union(
        *(_eos_token_ids(model, each) for each in (raw_config, nested, generation))
    )
    sizes = text.vocab_size, spec.max_positions if spec else _max_positions(model, text)
    kinds = MEDIA_KINDS.get(config.model_type, ())
    return Checkpoint(
        model,
        files.folder,
        config,
        spec,
        *sizes,
        kinds,
        files.fetch_weights(),
        eos_token_ids,
        defaults,
    )


def _max_positions(model: str, config: Any) -> int:
    """Past their first context, longrope and dynamic RoPE follow the batch's longest sequence, so that is the limit."""
    rope, most = (
        getattr(config, "rope_parameters", None) or {},
        getattr(config, "max_position_embeddings", None),
    )
    if not most:
        raise ModelLoadError(
            f"{model} ({config.model_type}) is not supported: it declares no context length",
            "model",
        )
    if rope.get("rope_type") == "longrope":
        return int(
            rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
        )
    return int(most)


def _eos_token_ids(model: str, config: dict[str, Any]) -> frozenset[int]:
    declared = config.get("eos_token_id")
    ids = declared if isinstance(declared, list) else [] if declared is None else [declared]
    if not all(isinstance(token, int) for token in ids):
        raise ModelLoadError(
            f"{model} declares eos_token_id={declared!r}, which must be an id or a list of ids",
            "model",
        )
    return frozenset(ids)
