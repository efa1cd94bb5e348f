"""The base of every options struct: names, types and ranges are checked however it is built."""

import difflib
import functools
import math
import reprlib
from collections.abc import Collection, Iterable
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
    value = [_plain(item) for item in value] if isinstance(value, list | tuple) else _plain(value)
    if isinstance(value, float) and not math.isfinite(value):
        raise InvalidInputError(f"{name} must be a finite number, got {value}", name)
    try:
        return msgspec.convert(value, annotation)
    except (msgspec.ValidationError, UnicodeError) as error:
        kind = msgspec.inspect.type_info(annotation)
        choices = getattr(kind.type if isinstance(kind, msgspec.inspect.Metadata) else kind, "values", None)
        reason = f"expected one of {', '.join(choices)}" if choices else str(error).replace("Expected", "expected")
        raise InvalidInputError(f"{name}={reprlib.repr(value)} is invalid: {reason}", name) from None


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
