"""Makes command-line flags of an options struct, and reads the same names from a TOML file."""

import argparse
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from ..errors import InvalidInputError
from ..options import Options, pick, reject_unknown
from ..text.encoding import decode_text
from .spellings import parse_count


def flag_of(name: str) -> str:
    """Returns the flag that sets an option: `--max-tokens` for `max_tokens`."""
    return "--" + name.replace("_", "-")


def option_names(structs: Sequence[type[Options]]) -> list[str]:
    """Returns the names of all the structs' options."""
    return [name for struct in structs for name in struct.__struct_fields__]


def check_values(values: dict[str, Any], structs: Sequence[type[Options]]) -> None:
    """Raises `InvalidInputError` if a struct refuses its share of the values."""
    for struct in structs:
        struct(**pick(values, struct))


def add_flags(parser: argparse.ArgumentParser, title: str, options: type[Options]) -> None:
    """Adds a group with a flag for each option that has a description.

    A flag that is not given leaves no attribute, so that a config file can fill it in.
    """
    group = parser.add_argument_group(title)
    struct = inspect.type_info(options)
    assert isinstance(struct, inspect.StructType)

    for field in struct.fields:
        if not isinstance(field.type, inspect.Metadata):
            continue  # it has no description, being only for Python
        settings = _argparse_settings(field.type.type)
        if field.name == "lora_modules":
            settings = {"action": _NamedPaths, "nargs": "+", "metavar": "NAME=PATH"}
        group.add_argument(
            flag_of(field.name),
            help=_help_text(field.type, field.default),
            default=argparse.SUPPRESS,
            **settings,
        )


class _NamedPaths(argparse.Action):
    """Gathers `name=path`, or vLLM's `{"name": ..., "path": ...}`, from every use of a flag."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        paths = getattr(namespace, self.dest, {})
        for value in values:
            name, _, path = value.partition("=")
            if value.startswith("{"):
                try:
                    name, path = msgspec.structs.astuple(
                        msgspec.json.decode(value, type=_NamedPath)
                    )
                except (msgspec.DecodeError, UnicodeError) as error:
                    raise argparse.ArgumentError(self, str(error)) from None
            if not (name and path):
                raise argparse.ArgumentError(self, f"expected NAME=PATH, got {value!r}")
            if name in paths:
                raise argparse.ArgumentError(self, f"the name {name!r} is given twice")
            paths[name] = path
        setattr(namespace, self.dest, paths)


class _NamedPath(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    path: str


def _help_text(metadata: inspect.Metadata, default: object) -> str:
    assert metadata.extra_json_schema
    text: str = metadata.extra_json_schema["description"]
    if default not in (None, ()) and default is not False:
        text += f" (default: {default})"
    return text.replace("%", "%%")  # argparse treats help as a format string


def _argparse_settings(kind: inspect.Type) -> dict[str, Any]:
    """Returns the keywords of `add_argument` that parse a value of this type."""
    match kind:
        case inspect.UnionType():
            return _argparse_settings(kind.types[0])
        case inspect.VarTupleType():
            return _argparse_settings(kind.item_type) | {"action": "append"}
        case inspect.BoolType():
            return {"action": argparse.BooleanOptionalAction}
        case inspect.LiteralType():
            return {"choices": kind.values}
        case inspect.DictType() | inspect.StructType():
            return {"type": _parse_json, "metavar": "JSON"}
        case inspect.IntType():
            return {"type": parse_count, "metavar": "N"}
        case inspect.FloatType():
            return {"type": float, "metavar": "N"}
        case _:
            return {"type": str, "metavar": "TEXT"}


def _parse_json(text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError) as error:
        # argparse shows the cause of this kind of error only.
        raise argparse.ArgumentTypeError(str(error)) from None
    except RecursionError:
        raise argparse.ArgumentTypeError("it is nested too deeply") from None


def read_config(path: Path, structs: Sequence[type[Options]]) -> dict[str, Any]:
    """Returns the options in a TOML file, checked against the structs that declare them."""
    try:
        table = tomllib.loads(decode_text(path.read_bytes(), str(path)))
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}", "config") from None
    except tomllib.TOMLDecodeError as error:
        raise InvalidInputError(f"{path} is not valid TOML: {error}", "config") from None
    except RecursionError:
        raise InvalidInputError(f"cannot read {path}: it is nested too deeply", "config") from None

    try:
        values = _by_option_name(table, option_names(structs))
        check_values(values, structs)
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}", error.param) from None
    return values


def _by_option_name(table: dict[str, Any], known: list[str]) -> dict[str, Any]:
    """Returns the table with option names for keys. A key may have hyphens, as a flag does."""
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if isinstance(value, dict) and name not in known:
            raise InvalidInputError(f"options go at the top level, not in a table such as [{key}]")
        if name in values:
            raise InvalidInputError(f"{name} is given twice")
        values[name] = value

    reject_unknown(values, known)
    return values
