"""Reads the fields that the bodies of OpenAI's completions and chat APIs have in common."""

from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import Meta

from ...core.sampling.params import SamplingParams
from ...errors import InvalidInputError
from ...kv_transfer.messages import TransferParams
from ..service.specs import constrained
from ..wire import Json
from .body import Body

# Fields that have no bearing on the reply, or are only hints.
IGNORED = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
    "request_id",
    "verbosity",
    # These are llama.cpp's and Ollama's. The last four tune samplers that must be off.
    *("cache_prompt", "id_slot", "keep_alive", "return_progress", "timings_per_token"),
    *("dynatemp_exponent", "mirostat_eta", "mirostat_tau", "xtc_threshold"),
}

# What routers and llama.cpp's clients add to any call, each with the values that ask for nothing.
ADDED_BY_OTHERS: dict[str, tuple[object, ...]] = {
    "return_hidden_states": (False,),
    "separate_reasoning": (True,),
    "stream_reasoning": (True,),
    "dynatemp_range": (0,),
    "min_keep": (0, 1),
    "mirostat": (0,),
    "n_probs": (0,),
    "tfs_z": (1,),
    "top_n_sigma": (-1, 0),
    "typical_p": (1,),
    "xtc_probability": (0,),
}
ALIASES = {"repeat_penalty": "repetition_penalty", "no_stop_trim": "include_stop_str_in_output"}

# Options of OpenAI's and vLLM's that are not supported, each with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = ADDED_BY_OTHERS | {
    "best_of": (1,),
    "suffix": ("",),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "moderation": (),
    "web_search_options": (),
    "use_beam_search": (False,),
    "early_stopping": (False,),
    "length_penalty": (1,),
    "chat_template": (),
    "spaces_between_special_tokens": (True,),
    "return_prompt_text": (False,),
    "mm_processor_kwargs": ({},),
    "media_io_kwargs": ({},),
    "vllm_xargs": ({},),
}

# vLLM's older names for the kinds of `structured_outputs`.
_GUIDED = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
}


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # a hint: no padding is sent


class Schema(msgspec.Struct):
    schema: Json


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None
    schema: Json | None = None  # where llama.cpp's clients and the Responses API put it

    def form(self, field: str = "response_format", missing: str = "json_schema.schema") -> Json:
        """Returns a format other than text as a value of `structured_outputs`."""
        schema = self.json_schema.schema if self.json_schema else self.schema
        if schema is not None:
            return {"json": schema}
        if self.type == "json_object":
            return {"json_object": True}
        raise InvalidInputError(f"{field} needs {missing}", field)


class GenerationBody(Body, kw_only=True):
    """The body of a call that generates. It takes every sampling option as a field too."""

    ignored: ClassVar = IGNORED
    unsupported: ClassVar = UNSUPPORTED
    aliases: ClassVar = ALIASES | {"n_predict": "max_tokens"}
    sampling_names: ClassVar = {*SamplingParams.__struct_fields__, *_GUIDED}

    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    kv_transfer_params: TransferParams | None = None
    include_reasoning: bool = True
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None

    def __post_init__(self) -> None:
        if self.stream_options is not None and not self.stream:
            raise InvalidInputError("stream_options needs stream to be true", "stream_options")
        if self.truncate_prompt_tokens == 0:
            message = "truncate_prompt_tokens must keep a token, or be -1 for as many as fit"
            raise InvalidInputError(message, "truncate_prompt_tokens")

    def sampling_options(self) -> Json:
        """Returns the options under the names that `SamplingParams` has for them."""
        options = {name: value for name, value in self.sampling.items() if name not in _GUIDED}
        if self.response_format is not None and self.response_format.type != "text":
            options = constrained(options, self.response_format.form(), "response_format")
        for name, kind in _GUIDED.items():
            if name in self.sampling:
                options = constrained(options, {kind: self.sampling[name]}, name)
        return options

    def field_names(self) -> dict[str, str]:
        """Returns the names that the client used, where `SamplingParams` has others."""
        forms = [name for name in _GUIDED if name in self.sampling]
        if self.response_format is not None and self.response_format.type != "text":
            forms.append("response_format")
        return {"structured_outputs": forms[0]} if forms else {}
