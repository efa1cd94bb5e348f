"""The types of those fields of `SamplingParams` that are more than a number or a list."""

from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import astuple

from ...errors import InvalidInputError
from ...options import Options

Text = Annotated[str, Meta(min_length=1)]
TokenId = Annotated[int, Meta(ge=0)]
BestTokens = Annotated[int, Meta(ge=0, le=100)]
_MOST = 2**31 - 1
_PatternSize = Annotated[int, Meta(ge=0, le=1024)]


class StructuredOutputsParams(Options, frozen=True, kw_only=True):
    """The form that a reply must take. Give exactly one field."""

    json: dict[str, Any] | Text | None = None  # a JSON schema
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[tuple[str, ...], Meta(min_length=1)] | None = None
    grammar: Text | None = None  # Lark or GBNF

    def __post_init__(self) -> None:
        super().__post_init__()
        given = [value for value in astuple(self) if value is not None and value is not False]
        if len(given) != 1:
            names = ", ".join(self.__struct_fields__)
            raise InvalidInputError(
                f"structured_outputs needs exactly one of {names}", "structured_outputs"
            )


class RepetitionDetectionParams(Options, frozen=True, kw_only=True):
    """A reply loops once it ends in `min_count` copies of a pattern of tokens of such a size."""

    max_pattern_size: _PatternSize = 0  # 0 is off
    min_pattern_size: _PatternSize = 0
    min_count: Annotated[int, Meta(ge=0, le=1 << 20)] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_pattern_size > self.max_pattern_size:
            message = "repetition_detection has a min_pattern_size above its max_pattern_size"
            raise InvalidInputError(message, "repetition_detection")
        if self.max_pattern_size and self.min_count < 2:
            message = "repetition_detection needs a min_count of 2 or more"
            raise InvalidInputError(message, "repetition_detection")


STRUCTS = {
    "structured_outputs": StructuredOutputsParams,
    "repetition_detection": RepetitionDetectionParams,
}

DryMultiplier = Annotated[
    float, Meta(ge=0, le=100, description="penalises a token that extends a repeat; 0 is off")
]
DryBase = Annotated[
    float, Meta(ge=1, le=100, description="the DRY penalty's growth with each token of a repeat")
]
DryAllowedLength = Annotated[
    int, Meta(ge=1, le=_MOST, description="the shortest repeat whose extension DRY penalises")
]
DryLastN = Annotated[
    int, Meta(ge=-1, le=_MOST, description="the latest tokens that DRY searches; -1 is all")
]
DryBreakers = Annotated[
    Annotated[tuple[Annotated[str, Meta(min_length=1, max_length=40)], ...], Meta(max_length=32)],
    Meta(description="text that no repeat reaches across"),
]
NgramSize = Annotated[
    int, Meta(ge=0, le=_MOST, description="no run of this many tokens comes twice; 0 is off")
]
RepetitionDetection = Annotated[
    RepetitionDetectionParams | None,
    Meta(description="ends a reply that loops: max_pattern_size, min_pattern_size, min_count"),
]
ThinkingBudget = Annotated[
    Annotated[int, Meta(ge=-1, le=_MOST)] | None,
    Meta(description="the most tokens of reasoning; -1 is no limit"),
]
LogprobTokenIds = Annotated[
    Annotated[tuple[TokenId, ...], Meta(max_length=256)] | None,
    Meta(description="also report the log-probabilities of these token ids"),
]
Prediction = Annotated[
    Annotated[str, Meta(max_length=1 << 18)] | None,
    Meta(description="text that the reply is expected to resemble, which only makes it faster"),
]
