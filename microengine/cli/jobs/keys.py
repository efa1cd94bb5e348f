"""Tells the keys of a record that belong to its request from those that are carried along."""

import functools
import reprlib

from ...errors import InvalidInputError, meant_by
from ...server.protocols.chat import ChatBody
from ...server.protocols.completions import CompletionBody
from ...server.wire import Json

BATCH_LINE_KEYS = ("method", "url", "body")

# Fields that the server ignores, such as `user` and `metadata`, are not among these.
REQUEST_FIELDS = {
    name
    for body in (CompletionBody, ChatBody)
    for name in (*body.__struct_fields__, *body.sampling_names, *body.unsupported, *body.aliases)
} - {"model", "sampling"}

_LONGEST_PLAIN_WORD = 10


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
    meant = meant_by(name, REQUEST_FIELDS)
    # A short word is often near to another, as `step` is to `stop`.
    is_word = meant and "_" not in meant and len(meant) <= _LONGEST_PLAIN_WORD
    return None if is_word and name.lower() != meant else meant
