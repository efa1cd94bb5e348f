"""Reads what a model's generation_config.json asks of the sampler."""

import reprlib
from typing import Annotated, NamedTuple

import msgspec

from ..core.sampling.masks import BannedTokens
from ..core.sampling.params import SamplingParams
from ..errors import InvalidInputError, ModelLoadError
from ..options import checked
from ..weights.files import Json, ModelFiles

_Ids = list[Annotated[int, msgspec.Meta(ge=0)]]

# The settings that are defaults of `SamplingParams`, with the names that they have there.
_DEFAULTS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "no_repeat_ngram_size": "no_repeat_ngram_size",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
}
# The settings that we lack and that change transformers' tokens, each with its neutral value.
_UNSUPPORTED: Json = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "constraints": [],
    "force_words_ids": [],
    "guidance_scale": 1,
    "sequence_bias": [],
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "min_length": 0,
    "token_healing": False,
    "watermarking_config": None,
}
_UNSUPPORTED_FILTERS: Json = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}


class GenerationConfig(NamedTuple):
    eos_token_ids: frozenset[int]
    default_params: SamplingParams
    banned: BannedTokens  # for every request, whatever its parameters


def read_generation_config(model: str, files: ModelFiles) -> GenerationConfig:
    config = files.config()
    given = {key: value for key, value in files.generation_config().items() if value is not None}
    text_config = config.get("thinker_config", config).get("text_config") or {}
    eos_token_ids = read_eos_token_ids(model, [config, text_config, given])
    try:
        _refuse_unsupported(given)
        return GenerationConfig(
            eos_token_ids, _default_params(given), _banned(given, eos_token_ids)
        )
    except InvalidInputError as error:
        raise ModelLoadError(f"{files.generation_path}: {error}", "model") from error


def read_eos_token_ids(model: str, configs: list[Json]) -> frozenset[int]:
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


def _refuse_unsupported(given: Json) -> None:
    unsupported = _UNSUPPORTED
    if given.get("do_sample") is not False:
        unsupported = unsupported | _UNSUPPORTED_FILTERS
    for name, off in unsupported.items():
        if given.get(name, off) != off:
            raise InvalidInputError(
                f"{name}={reprlib.repr(given[name])} is not supported; to run the model without "
                "it, load a copy whose file leaves it out"
            )


def _default_params(given: Json) -> SamplingParams:
    defaults = {ours: given[theirs] for theirs, ours in _DEFAULTS.items() if theirs in given}
    if given.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return SamplingParams(**defaults)


def _banned(given: Json, eos_token_ids: frozenset[int]) -> BannedTokens:
    always = checked("suppress_tokens", given.get("suppress_tokens", []), _Ids)
    first = checked("begin_suppress_tokens", given.get("begin_suppress_tokens", []), _Ids)
    words = checked("bad_words_ids", given.get("bad_words_ids", []), list[_Ids])
    # transformers does not count an EOS as a bad word.
    words = [word for word in words if len(word) > 1 or not eos_token_ids.issuperset(word)]
    return BannedTokens(runs=[*words, *([token] for token in always)], at_start=first)
