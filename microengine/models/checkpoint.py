"""Reads what a model's files declare, and refuses a model that cannot run before it is fetched."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ..errors import ModelLoadError, one_line
from ..weights.digests import FileVersion
from ..weights.files import Json, ModelFiles
from ..weights.hub import SizeCheck
from .decoder import DecoderSpec
from .families.positions import longrope_context, max_positions, use_long_factors
from .families.support import UnsupportedConfigError, UnsupportedModelError
from .find import find_files
from .generation import GenerationConfig, read_generation_config
from .registry import FAMILIES, Family, family_of

_GENERATIVE = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "OmniModel")
_ATTENTION_TYPES = {"full_attention", "sliding_attention"}


@dataclass(frozen=True)
class Checkpoint:
    """A model's files, and what their configs say."""

    name: str  # as the user gave it
    files: ModelFiles
    config: PreTrainedConfig
    text_config: Any  # that of its decoder
    spec: DecoderSpec | None  # None if it needs the transformers backend
    why_not_native: str | None  # what the native layers then lack
    vocab_size: int
    max_positions: int
    generation: GenerationConfig
    weight_files: tuple[FileVersion, ...] = ()  # as they were before they were read

    @property
    def folder(self) -> Path:
        return self.files.folder

    @property
    def lora_folder(self) -> Path | None:
        """The adapter that must be applied to the weights, if the model was given as one."""
        return self.files.lora_folder

    @property
    def family(self) -> Family:
        return family_of(self.config.model_type)

    @property
    def media_kinds(self) -> tuple[str, ...]:
        return self.family.media_kinds

    def load_tokenizer(self) -> Any:
        return self.files.load_tokenizer(self.config)

    def unsupported(self, reason: str) -> ModelLoadError:
        """Returns the error that refuses this model."""
        message = f"{self.name} ({self.config.model_type}) is not supported: {reason}"
        return ModelLoadError(message, "model")


def open_checkpoint(
    model: str,
    revision: str | None,
    max_model_len: int | None = None,
    check_size: SizeCheck | None = None,
) -> Checkpoint:
    """Opens a file, a folder or a hub model. The weights are downloaded last.

    A `max_model_len` beyond the original context gives a native model longrope's long factors.
    """
    files = find_files(model, revision, check_size)
    config, spec, why_not_native = _read_config(model, files)
    # An Omni model keeps the config of its text model inside that of its "thinker".
    text_config = getattr(config, "thinker_config", config).get_text_config()
    context = spec.max_positions if spec else _max_positions(model, text_config)
    original = longrope_context(text_config)
    if spec and original and (max_model_len or 0) > original:
        use_long_factors(text_config)
        spec = _describe(config)
    elif original:
        context = min(context, original)
    checkpoint = Checkpoint(
        name=model,
        files=files,
        config=config,
        text_config=text_config,
        spec=spec,
        why_not_native=why_not_native,
        vocab_size=text_config.vocab_size,
        max_positions=context,
        generation=read_generation_config(model, files),
    )
    if checkpoint.lora_folder and why_not_native:
        raise checkpoint.unsupported(f"a LoRA adapter needs our layers, and {why_not_native}")
    if spec is None and (problem := _why_not_on_transformers(text_config)):
        raise checkpoint.unsupported(f"{problem}, and {why_not_native}")
    files.mapped_weights = spec.mapped_weights if spec else 0
    return replace(checkpoint, weight_files=tuple(map(FileVersion.of, files.fetch_weights())))


def _read_config(
    model: str, files: ModelFiles
) -> tuple[PreTrainedConfig, DecoderSpec | None, str | None]:
    """Parses the config. Also returns the native decoder, or why there is none."""
    raw = files.config()
    model_type = raw.get("model_type")
    if model_type not in [*FAMILIES, *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]:
        raise ModelLoadError(
            f"{model} is not supported: transformers has no causal language model for its "
            f"model_type {model_type!r}, and no code from a model's repository is run",
            "model",
        )
    _refuse_other_heads(model, raw)
    try:
        config = AutoConfig.for_model(**_with_floats(raw))
        return config, _describe(config), None
    except UnsupportedConfigError as error:
        family = family_of(config.model_type)
        needs_media = (
            family.media_kinds and not family.serves_text_alone
        )  # the transformers backend takes none
        is_causal_lm = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        if needs_media or not is_causal_lm or isinstance(error, UnsupportedModelError):
            raise ModelLoadError(f"{model} is not supported: {error}", "model") from None
        if not files.is_readable_by_transformers:
            message = (
                f"{model} is not supported: a quantised or GGUF model needs our layers, and {error}"
            )
            raise ModelLoadError(message, "model") from None
        return config, None, str(error)
    except Exception as error:  # transformers' validation raises many unrelated types
        message = f"{model} has an invalid {files.config_name}: {one_line(error)}"
        raise ModelLoadError(message, "model") from error


def _why_not_on_transformers(config: Any) -> str | None:
    """Names what that backend would get wrong, as far as a config shows it."""
    if getattr(config, "attention_chunk_size", None):
        return "it has chunked attention (attention_chunk_size)"
    if unknown := set(getattr(config, "layer_types", None) or ()) - _ATTENTION_TYPES:
        return f"it has {min(unknown)} layers"
    if getattr(config, "index_topk", None):
        return "an indexer chooses its keys (index_topk)"
    return None


def _with_floats(value: Any) -> Any:
    """Copies a config's JSON. transformers writes an infinity as `{"__float__": "Infinity"}`."""
    if isinstance(value, list):
        return [_with_floats(each) for each in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:
        return float(value["__float__"])
    return {key: _with_floats(each) for key, each in value.items()}


def _refuse_other_heads(model: str, raw: Json) -> None:
    architectures = raw.get("architectures")
    for name in architectures if isinstance(architectures, list) else ():
        if not str(name).endswith(_GENERATIVE):
            raise ModelLoadError(f"{model} is not supported: its architecture is {name!r}", "model")


def _describe(config: PreTrainedConfig) -> DecoderSpec:
    inner = config
    if family_of(config.model_type).wraps_decoder:
        inner = config.get_text_config()
    describe = family_of(inner.model_type).describe
    if describe is None:
        raise UnsupportedConfigError(f"{inner.model_type} has no native layers")
    spec = describe(inner)
    return spec._replace(tied=spec.tied or getattr(config, "tie_word_embeddings", False))


def _max_positions(model: str, config: Any) -> int:
    """Returns the context of a model that runs on the transformers backend."""
    declared = getattr(config, "max_position_embeddings", None)
    if not declared:
        raise ModelLoadError(
            f"{model} ({config.model_type}) is not supported: it declares no context length",
            "model",
        )
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn":
        return max_positions(config)
    return int(declared)
