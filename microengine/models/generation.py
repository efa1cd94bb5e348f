"""Reads what a model's generation_config.json asks of the sampler."""

from typing import NamedTuple

from ..errors import ModelLoadError
from ..weights.files import Json, ModelFiles

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class GenerationConfig(NamedTuple):
    eos_token_ids: frozenset[int]
    sampling_defaults: Json  # by the names of `SamplingParams`


def read_generation_config(model: str, files: ModelFiles) -> GenerationConfig:
    config = files.config()
    generation = files.generation_config()
    text_config = config.get("thinker_config", config).get("text_config") or {}
    return GenerationConfig(
        eos_token_ids=_eos_token_ids(model, [config, text_config, generation]),
        sampling_defaults=_sampling_defaults(generation),
    )


def _eos_token_ids(model: str, configs: list[Json]) -> frozenset[int]:
    found: list[int] = []
    for config in configs:
        declared = config.get("eos_token_id")
        if declared is None:
            continue
        ids = declared if isinstance(declared, list) else [declared]
        if not all(isinstance(token, int) for token in ids):
            raise ModelLoadError(
                f"{model} declares eos_token_id={declared!r}, which must be an id or a list of ids",
                "model",
            )
        found += ids
    return frozenset(found)


def _sampling_defaults(generation: Json) -> Json:
    defaults = {key: generation[key] for key in _SAMPLING_KEYS if generation.get(key) is not None}
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults
