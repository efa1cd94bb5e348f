"""Makes command-line flags of an options struct, and reads the same names from a TOML file."""

import argparse
import tomllib
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from ..config import Options, pick, reject_unknown
from ..errors import InvalidInputError
from ..text.encoding import decode_text

_PARSERS = {inspect.IntType: int, inspect.FloatType: float}


def add_flags(parser: argparse.ArgumentParser, title: str, options: type[Options]) -> None:
    """A flag that is not given leaves no attribute, so that a config file can fill it in."""
    group = parser.add_argument_group(title)
    struct = inspect.type_info(options)
    assert isinstance(struct, inspect.StructType)
    for field in struct.fields:
        if not isinstance(
            field.type, inspect.Metadata
        ):  # it has no description, being only for Python
            continue
        description = (field.type.extra_json_schema or {})["description"]
        if field.default not in (None, ()) and field.default is not False:
            description += f" (default: {field.default})"
        description = description.replace("%", "%%")
        flag = "--" + field.name.replace("_", "-")
        group.add_argument(
            flag, help=description, default=argparse.SUPPRESS, **_parsing(field.type.type)
        )


def _json(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parsing(kind: inspect.Type) -> dict[str, Any]:
    if isinstance(kind, inspect.UnionType):
        return _parsing(kind.types[0])
    if isinstance(kind, inspect.VarTupleType):
        return _parsing(kind.item_type) | {"action": "append"}
    if isinstance(kind, inspect.BoolType):
        return {"action": argparse.BooleanOptionalAction}
    if isinstance(kind, inspect.DictType | inspect.StructType):
        return {"type": _json, "metavar": "JSON"}
    if isinstance(kind, inspect.LiteralType):
        return {"choices": kind.values}
    parser = _PARSERS.get(type(kind), str)
    return {"type": parser, "metavar": "TEXT" if parser is str else "N"}


def read_config(path: Path, structs: list[type[Options]]) -> dict[str, Any]:
    try:
        table = tomllib.loads(decode_text(path.read_bytes(), str(path)))
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}", "config") from None
    except tomllib.TOMLDecodeError as error:
        raise InvalidInputError(f"{path} is not valid TOML: {error}", "config") from None
    values: dict[str, Any] = {}
    known = [name for struct in structs for name in struct.__struct_fields__]
    try:
        for key, value in table.items():
            name = key.replace("-", "_")
            if isinstance(value, dict) and name not in known:
                raise InvalidInputError(
                    f"options go at the top level, not in a table such as [{key}]"
                )
            if name in values:
                raise InvalidInputError(f"{name} is given twice")
            values[name] = value
        reject_unknown(values, known)
        for struct in structs:
            struct(**pick(values, struct))
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}", error.param) from None
    return values
