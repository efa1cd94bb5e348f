"""The base class of every struct of options, which checks their names, types and ranges."""

import functools
import math
import reprlib
from collections.abc import Collection, Iterable
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta

from .errors import InvalidInputError, meant_by


def reject_unknown(names: Iterable[str], known: Collection[str]) -> None:
    """Refuses the first name that is not known, and suggests the nearest one that is."""
    for name in names:
        if name in known:
            continue
        meant = meant_by(name, known)
        hint = (
            f"did you mean {meant!r}?" if meant else f"the options are {', '.join(sorted(known))}"
        )
        raise InvalidInputError(f"unknown option {reprlib.repr(name)}; {hint}", name)


def to_builtin(value: Any) -> Any:
    """Returns a NumPy or torch scalar or array as a Python number or list."""
    return value.tolist() if hasattr(value, "tolist") else value


def checked(name: str, value: Any, annotation: Any) -> Any:
    """Returns `value` as the annotated type, or raises an error that names field and limit."""
    value = to_builtin(value)
    if isinstance(value, list | tuple | range):
        value = list(value)
        if any(hasattr(kind, "tolist") for kind in set(map(type, value))):
            value = [to_builtin(item) for item in value]
    elif isinstance(value, dict):  # JSON and TOML have only strings for keys
        value = {str(to_builtin(key)): to_builtin(item) for key, item in value.items()}
    elif isinstance(value, float) and not math.isfinite(value):
        raise InvalidInputError(f"{name} must be a finite number, got {value}", name)
    try:
        return msgspec.convert(value, annotation, str_keys=True)
    except (msgspec.ValidationError, UnicodeError) as error:
        message = f"{name}={reprlib.repr(value)} is invalid: {_expectation(annotation, error)}"
        raise InvalidInputError(message, name) from None


def _expectation(annotation: Any, error: Exception) -> str:
    """Says what was expected. msgspec's own message does not list a literal's choices."""
    kind = msgspec.inspect.type_info(annotation)
    if isinstance(kind, msgspec.inspect.Metadata):
        kind = kind.type
    if isinstance(kind, msgspec.inspect.LiteralType):
        return f"expected one of {', '.join(map(str, kind.values))}"
    return str(error).replace("Expected", "expected")


@functools.cache
def fields(struct: type[msgspec.Struct]) -> tuple[msgspec.structs.FieldInfo, ...]:
    """Returns a struct's fields. msgspec would resolve their annotations again at each call."""
    return msgspec.structs.fields(struct)


def pick(values: dict[str, Any], struct: type[msgspec.Struct]) -> dict[str, Any]:
    """Returns the values that are fields of `struct`."""
    return {name: value for name, value in values.items() if name in struct.__struct_fields__}


class _RejectsUnknown(msgspec.StructMeta):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        reject_unknown(kwargs, cls.__struct_fields__)
        return super().__call__(*args, **kwargs)


class Options(msgspec.Struct, frozen=True, metaclass=_RejectsUnknown):
    """A frozen struct whose names, types and ranges are checked, however it is built."""

    def __post_init__(self) -> None:
        for field in fields(type(self)):
            value = getattr(self, field.name)
            if value is not field.default:
                value = checked(field.name, value, field.type)
                msgspec.structs.force_setattr(self, field.name, value)

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with some fields changed, checked like a new one."""
        return type(self)(**msgspec.structs.asdict(self) | changes)


Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
