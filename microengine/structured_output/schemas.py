"""Reads JSON schemas, and rewrites them in the terms that llguidance can enforce.

A rewritten schema may allow less than the given one. It allows more only by dropping hints:
`uniqueItems`, and a `format` that llguidance does not know.
"""

import re
from collections.abc import Callable
from typing import Any

from llguidance import LLMatcher, LLTokenizer

Json = dict[str, Any]

# Where any whitespace may go, a small model can fill its reply with it.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

KNOWN_FORMATS = (
    *("date", "time", "date-time", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
)
UUID = "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
ANNOTATIONS = {
    *("$schema", "$id", "$comment", "$defs", "definitions", "title", "description", "default"),
    *("examples", "deprecated", "readOnly", "writeOnly", "contentEncoding", "contentMediaType"),
}

# These keywords hold one schema, a list of them, or a schema for each of some names.
_HOLD_ONE = ("items", "additionalItems", "additionalProperties")
_HOLD_LIST = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_HOLD_NAMED = ("properties", "patternProperties", "$defs", "definitions")

_LOOK_AROUND = re.compile(r"\(\?<?[=!]")
# This is how zod's pattern for an email address starts, and the same without looking ahead.
_ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)"
_PLAIN_EMAIL = r"^([A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*"

_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_MOST_VISITS = 256  # of the schemas that one value's types are gathered from
# llguidance has 65,536 symbols and takes six for each, and it needs seconds to find that out.
_MOST_OPTIONAL_PROPERTIES = 11_000


def enforceable(root: Json) -> Json:
    """Returns the schema as llguidance should get it. Raises ValueError if it could fail later."""
    rewritten: Json = _rewritten(root, lambda schema: _enforceable_part(schema, root))
    return rewritten


def closed(root: Json) -> Json:
    """Returns a schema whose objects take only the keys that they declare, unless they say more."""

    def close(schema: Json) -> Json:
        declared = schema.get("properties")
        required = schema.get("required", [])
        if not isinstance(declared, dict) or not isinstance(required, list):
            return schema
        if any(not isinstance(key, str) or key not in declared for key in required):
            return schema
        return {"additionalProperties": False} | schema

    has_joins = False

    def note_joins(schema: Json) -> Json:
        nonlocal has_joins
        joins = schema.keys() & {"$ref", "anyOf", "oneOf"} and "properties" in schema
        has_joins |= bool(joins) or "allOf" in schema
        return schema

    # Where one object's keys are declared in several schemas, each would shut out the others'.
    _rewritten(root, note_joins)
    return root if has_joins else _rewritten(root, close)


def resolved(schema: object, root: Json) -> Json:
    """Returns what a schema refers to, with its own keywords. Anything unreadable gives {}."""
    if not isinstance(schema, dict):
        return {}
    reference = schema.get("$ref")
    if not isinstance(reference, str) or not reference.startswith("#"):
        return schema
    target: object = root
    for step in reference.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    if not isinstance(target, dict):
        return schema
    return target | {key: value for key, value in schema.items() if key != "$ref"}


def type_of(value: object) -> str:
    """Returns the JSON type of a decoded value. An integer counts as a number."""
    return _TYPE_NAMES.get(type(value), "object")


def property_types(root: Json, key: str) -> set[str]:
    """Returns the types that a schema names for one key's value, as `type_of` names them."""
    top = resolved(root, root)
    declared = top.get("properties")
    pending = [top.get("additionalProperties")]
    if isinstance(declared, dict) and key in declared:
        pending = [declared[key]]

    types: set[str] = set()
    for _ in range(_MOST_VISITS):
        if not pending:
            break
        schema = resolved(pending.pop(), root)
        if "$ref" in schema:
            pending.append(schema)
        names = _listed(schema.get("type", []))
        types.update("number" if name == "integer" else str(name) for name in names)
        types.update(map(type_of, _listed(schema.get("enum", []))))
        if "const" in schema:
            types.add(type_of(schema["const"]))
        for keyword in ("anyOf", "oneOf", "allOf"):
            pending += _listed(schema.get(keyword, []))
    return types


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _rewritten(schema: Any, change: Callable[[Json], Json]) -> Any:
    """Applies a change to each schema within this one, and then to this one."""
    if not isinstance(schema, dict):
        return schema
    parts: Json = {}
    for keyword, value in schema.items():
        if keyword in _HOLD_NAMED and isinstance(value, dict):
            parts[keyword] = {name: _rewritten(each, change) for name, each in value.items()}
        elif keyword in _HOLD_LIST and isinstance(value, list):
            parts[keyword] = [_rewritten(each, change) for each in value]
        elif keyword in _HOLD_ONE:
            parts[keyword] = _rewritten(value, change)
    return change(schema | parts)


def _enforceable_part(given: Json, root: Json) -> Json:
    _check_width(given)
    schema = dict(given)
    schema.pop("uniqueItems", None)
    if schema.get("format") not in KNOWN_FORMATS:
        schema.pop("format", None)
    if isinstance(schema.get("pattern"), str):
        schema["pattern"] = schema["pattern"].replace(_ZOD_EMAIL, _PLAIN_EMAIL)
    if isinstance(schema.get("anyOf"), list):  # pydantic's Decimal is a number or such a string
        choices = [each for each in schema["anyOf"] if not _looks_around(each)]
        schema["anyOf"] = choices or schema["anyOf"]
    if "propertyNames" in schema:
        schema = _without_property_names(schema, resolved(schema["propertyNames"], root))
    if schema.get("patternProperties") and schema.get("properties"):
        _require_further_keys(schema)
    return schema


def _check_width(schema: Json) -> None:
    declared = schema.get("properties")
    if not isinstance(declared, dict):
        return
    num_optional = len(declared) - len(_listed(schema.get("required", [])))
    if num_optional > _MOST_OPTIONAL_PROPERTIES:
        raise ValueError(f"an object has {num_optional} optional properties, too many to compile")


def _looks_around(schema: object) -> bool:
    return isinstance(schema, dict) and bool(_LOOK_AROUND.search(str(schema.get("pattern"))))


def _without_property_names(schema: Json, names: Json) -> Json:
    """Says in other keywords what `propertyNames` does. If it cannot, llguidance will refuse."""
    rest = {key: value for key, value in schema.items() if key != "propertyNames"}
    limits = names.keys() - ANNOTATIONS - {"type", "format"}
    format = names.get("format")
    if not limits and format not in KNOWN_FORMATS:
        return rest
    if schema.keys() & {"properties", "patternProperties"}:
        return schema

    values = schema.get("additionalProperties", True)
    rest["additionalProperties"] = False
    if limits in ({"enum"}, {"const"}):
        keys = _listed(names.get("enum", names.get("const")))
        return rest | {"properties": {str(key): values for key in keys}}
    if limits == {"pattern"}:
        return rest | {"patternProperties": {names["pattern"]: values}}
    if limits and limits <= {"minLength", "maxLength"}:
        lengths = f"{names.get('minLength', 0)},{names.get('maxLength', '')}"
        return rest | {"patternProperties": {f"^.{{{lengths}}}$": values}}
    if not limits and format == "uuid":
        return rest | {"patternProperties": {f"^{UUID}$": values}}
    return schema


def _require_further_keys(schema: Json) -> None:
    """llguidance would allow a comma after the declared keys, and then find no key to follow it."""
    if schema.get("additionalProperties") is not False:
        return
    further_keys = {
        "type": "object",
        "properties": dict.fromkeys(schema["properties"], False),
        "patternProperties": dict.fromkeys(schema["patternProperties"], True),
        "additionalProperties": False,
    }
    grammar = LLMatcher.grammar_from_json_schema(further_keys)
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
    if matcher.consume_token(ord("{")) and not matcher.compute_logit_bias()[ord('"')]:
        raise ValueError("patternProperties matches no key but those in properties")
