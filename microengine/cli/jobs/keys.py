"""Tells the keys of a record that belong to its request from those that are carried along."""

import difflib
import functools
import reprlib

from ...errors import InvalidInputError
from ...server.protocols.chat import ChatBody
from ...server.protocols.completions import CompletionBody
from ...server.wire import Json

BATCH_LINE_KEYS = ("method", "url", "body")

# Fields that the server ignores, such as `user` and `metadata`, are not among these.
REQUEST_FIELDS = {
    name
    for body in (CompletionBody, ChatBody)
    for name in (*body.__struct_fields__, *body.sampling_names, *body.unsupported)
} - {"model", "sampling"}

_LEAST_LIKENESS = 0.7


def take_extra(fields: Json, *, is_batch_line: bool) -> Json:
    """Removes and returns the keys that mean nothing to a request."""
    known = set(REQUEST_FIELDS)
    if is_batch_line:
        known.update(BATCH_LINE_KEYS)
    return {name: fields.pop(name) for name in list(fields) if name not in known}


def refuse_near_misses(extra: Json) -> None:
    """Refuses a key such as `top_q`, since to carry it along would hide that it had no effect."""
    for name in extra:
        if meant := _field_like(name):
            raise InvalidInputError(
                f"unknown option {reprlib.repr(name)}; did you mean {meant!r}? "
                "To carry it to the output, put it inside metadata",
                name,
            )


@functools.lru_cache(maxsize=1024)
def _field_like(name: str) -> str | None:
    if name in (ChatBody.ignored or ()):
        return None
    nearest = difflib.get_close_matches(name.lower(), REQUEST_FIELDS, n=1, cutoff=_LEAST_LIKENESS)
    if not nearest or name.startswith(f"{nearest[0]}_"):  # `prompt_id` is no slip for `prompt`
        return None
    return nearest[0]
