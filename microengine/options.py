"""The base of every options struct: names, types and ranges are checked however it is built."""

import difflib
import functools
import math
import operator
import reprlib
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Self

import msgspec

from .errors import InvalidInputError


def reject_unknown(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
            hint = f"did you mean {nearest[0]!r}?" if nearest else f"the options are {', '.join(sorted(known))}"
            raise InvalidInputError(f"unknown option {reprlib.repr(name)}; {hint}", name)


def _plain(value: Any) -> Any:
    """NumPy's and torch's scalars and arrays as Python's."""
    return value.tolist() if hasattr(value, "tolist") else value


def checked(name: str, value: Any, annotation: Any) -> Any:
    """`value` as the annotated type, or an error that names the field, the value and the limit."""
    value = [_plain(item) for item in value] if isinstance(value, list | tuple | range) else _plain(value)
    if isinstance(value, dict):  # JSON and TOML have only strings for keys
        value = {str(_plain(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        raise InvalidInputError(f"{name} must be a finite number, got {value}", name)
    try:
        return msgspec.convert(value, annotation, str_keys=True)
    except (msgspec.ValidationError, UnicodeError) as error:
        kind = msgspec.inspect.type_info(annotation)
        choices = getattr(kind.type if isinstance(kind, msgspec.inspect.Metadata) else kind, "values", None)
        reason = f"expected one of {', '.join(choices)}" if choices else str(error).replace("Expected", "expected")
        raise InvalidInputError(f"{name}={reprlib.repr(value)} is invalid: {reason}", name) from None


def as_list(value: Any) -> Any:
    """Arrays, tensors and other sequences as lists; anything else as it is."""
    value = _plain(value)
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray) else value


def token_ids(tokens: Iterable[Any], vocab_size: int, field: str, param: str | None = None) -> list[int]:
    ids = []
    for token in tokens:
        try:
            index = operator.index(token)
        except TypeError:
            index = -1
        if isinstance(token, bool) or not 0 <= index < vocab_size:
            raise InvalidInputError(
                f"{field} holds {reprlib.repr(token)}, but the vocabulary's ids are 0 to {vocab_size - 1}",
                param or field,
            )
        ids.append(index)
    return ids


@functools.cache
def fields(struct: type[msgspec.Struct]) -> tuple[msgspec.structs.FieldInfo, ...]:
    return msgspec.structs.fields(struct)


class _RejectsUnknown(msgspec.StructMeta):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        reject_unknown(kwargs, cls.__struct_fields__)
        return super().__call__(*args, **kwargs)


class Options(msgspec.Struct, frozen=True, metaclass=_RejectsUnknown):
    def __post_init__(self) -> None:
        for field in fields(type(self)):
            value = getattr(self, field.name)
            if value is not field.default:
                msgspec.structs.force_setattr(self, field.name, checked(field.name, value, field.type))

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, checked like a new one."""
        return type(self)(**msgspec.structs.asdict(self) | changes)


def pick(values: dict[str, Any], struct: type[msgspec.Struct]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in struct.__struct_fields__}
