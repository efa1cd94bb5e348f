"""Reads the shapes in which callers give prompts and token ids."""

import operator
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any

from ..core.sampling.params import SamplingParams
from ..errors import InvalidInputError


def as_list(value: Any) -> Any:
    """Returns an array, tensor or other sequence as a list, and anything else as it is."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray):
        return list(value)
    return value


def as_batch(value: Any, *kinds: type) -> list[Any]:
    """Takes one item, or a list of items of these kinds. So a list of numbers is one prompt."""
    listed = as_list(value)
    if isinstance(listed, list) and (not listed or isinstance(as_list(listed[0]), kinds)):
        return listed
    return [listed]


def for_each_prompt(name: str, value: Any, num_prompts: int) -> list[Any]:
    """Takes one value for all the prompts, or a list with one for each."""
    if not isinstance(value, list | tuple):
        return [value] * num_prompts
    if len(value) != num_prompts:
        raise InvalidInputError(f"{name} has {len(value)} entries for {num_prompts} prompts", name)
    return list(value)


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
    for name in ("stop_token_ids", "allowed_token_ids", "logit_bias", "logprob_token_ids"):
        token_ids(getattr(params, name) or (), vocab_size, name)
