"""How one request samples and when it stops."""

from typing import Annotated

import msgspec
from msgspec import Meta

from ..options import Options

_StopString = Annotated[str, Meta(min_length=1)]


class SamplingParams(Options, frozen=True, kw_only=True):
    """The defaults are neutral: temperature 1, and no filter or penalty."""

    max_tokens: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="the most tokens to generate; the context also ends a reply"),
    ] = 256
    temperature: Annotated[float, Meta(ge=0, description="0 is greedy")] = 1.0
    top_k: Annotated[int, Meta(ge=-1, description="keep the k best tokens; 0 or -1 is off")] = 0
    top_p: Annotated[float, Meta(gt=0, le=1, description="keep the best tokens that hold this much probability")] = 1.0
    repetition_penalty: Annotated[
        float, Meta(gt=0, description="weakens tokens of the prompt and the output; 1 is off")
    ] = 1.0
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2, description="for each time a token was generated")] = 0.0
    presence_penalty: Annotated[float, Meta(ge=-2, le=2, description="once a token has been generated")] = 0.0
    seed: Annotated[int | None, Meta(description="makes the draws repeatable")] = None
    logprobs: Annotated[
        Annotated[int, Meta(ge=0, le=100)] | None,
        Meta(description="report each token's log-probability, and those of this many best tokens"),
    ] = None
    stop: Annotated[
        tuple[_StopString, ...] | _StopString | None, Meta(description="text that ends the reply and is left out of it")
    ] = ()
    stop_token_ids: Annotated[
        tuple[Annotated[int, Meta(ge=0)], ...] | None, Meta(description="token ids that end the reply")
    ] = ()
    ignore_eos: Annotated[bool, Meta(description="keep going past the model's end-of-sequence tokens")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        msgspec.structs.force_setattr(self, "stop", (self.stop,) if isinstance(self.stop, str) else self.stop or ())
        msgspec.structs.force_setattr(self, "stop_token_ids", self.stop_token_ids or ())
