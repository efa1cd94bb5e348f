"""Checks the token ids that a caller gives."""

import operator
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any

from ..config import to_builtin
from ..errors import InvalidInputError
from .params import SamplingParams


def as_list(value: Any) -> Any:
    """Returns an array, tensor or other sequence as a list, and anything else as it is."""
    value = to_builtin(value)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray):
        return list(value)
    return value


def token_ids(
    tokens: Iterable[Any], vocab_size: int, field: str, param: str | None = None
) -> list[int]:
    """Returns the tokens as plain ints, or raises an error that names `field` and the bad one."""
    given = list(tokens)
    if given and set(map(type, given)) == {int} and min(given) >= 0 and max(given) < vocab_size:
        return given  # the usual case, made quick

    ids = []
    for token in given:
        try:
            index = operator.index(token)
        except TypeError:
            index = -1
        if isinstance(token, bool) or not 0 <= index < vocab_size:
            raise InvalidInputError(
                f"{field} holds {reprlib.repr(token)}, "
                f"but the vocabulary's ids are 0 to {vocab_size - 1}",
                param or field,
            )
        ids.append(index)
    return ids


def check_ids(params: SamplingParams, vocab_size: int) -> None:
    """Refuses parameters that name a token outside the vocabulary."""
    for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
        token_ids(getattr(params, name) or (), vocab_size, name)
