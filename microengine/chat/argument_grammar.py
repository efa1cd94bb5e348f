"""Writes the rules, in llguidance's Lark, that hold a call's arguments to the tool's schema."""

import json
import re
from collections.abc import Callable

from llguidance import regex_to_lark

from ..structured_output.schemas import ANNOTATIONS, JSON_LAYOUT, UUID, Json, resolved
from .forms import JsonObject, Keywords, Tags

ANY_TEXT = "/(?s:.)*/"

_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_-]*/"

# llguidance knows formats only within JSON's quotes. Each of these allows a part of its format.
_DAY = "(0[1-9]|1[0-9]|2[0-8])"
_DATE = f"[0-9]{{4}}-((0[1-9]|1[0-2])-{_DAY}|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_DATE}|[0-9]{{2}}(0[48]|[2468][048]|[13579][26])-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_MINUTES = "[0-9]+M([0-9]+S)?"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_URI_TEXT = "([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P([0-9]+[YMWD]|([0-9]+D)?T([0-9]+H({_MINUTES})?|{_MINUTES}|[0-9]+S))",
    "email": rf"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "[0-9a-f]{1,4}(:[0-9a-f]{1,4}){7}",
    "uri": f"[a-z][a-z0-9+.-]*:{_URI_TEXT}(#{_URI_TEXT})?",
    "uuid": UUID,
}


def literal(text: str) -> str:
    """Returns what matches exactly this text. That is nothing at all for an empty one."""
    return json.dumps(text, ensure_ascii=False) if text else ""


class Rules:
    """The lines of a grammar, which are given names as they are added."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def add(self, body: str, *, attribute: str = "") -> str:
        name = f"rule{len(self.lines)}"
        self.lines.append(f"{name}{attribute}: {body}")
        return name

    def add_terminal(self, body: str) -> str:
        name = f"TERMINAL{len(self.lines)}"
        self.lines.append(f"{name}: {body}")
        return name

    def add_later(self) -> tuple[str, Callable[[str], None]]:
        """Returns a rule's name, and what sets its body. So the body can refer to the rule."""
        index = len(self.lines)
        name = self.add("")
        return name, lambda body: self.lines.__setitem__(index, f"{name}: {body}")

    def text_through(self, *ends: str, text: str = ANY_TEXT) -> str:
        """Returns a rule for `text`, up to and including the first of the `ends`."""
        return self.add(f"{text} ({' | '.join(map(literal, ends))})", attribute="[lazy]")


def arguments_rule(rules: Rules, style: JsonObject | Keywords | Tags, schema: Json) -> str:
    """Returns a rule for one tool's arguments. Raises ValueError if it cannot enforce them."""
    if isinstance(style, JsonObject):
        layout = JSON_LAYOUT if style.has_spaces else {"whitespace_flexible": False}
        return rules.add(f"%json {json.dumps({'x-guidance': layout} | schema)}")

    top = resolved(schema, schema)
    if unknown := _constraints(top) - _OBJECT_KEYWORDS:
        raise ValueError(f"{min(unknown)} cannot be enforced on this model's form of arguments")
    writer = _Values(rules, schema)
    if isinstance(style, Tags):
        return writer.members(top, lambda key, value: writer.tagged(style, key, value), comma="")
    return f"{writer.keywords(style, top)} {literal(style.end)}"


def _constraints(schema: Json) -> set[str]:
    return {key for key in schema.keys() - ANNOTATIONS if not key.startswith("x-")}


class _Values:
    """Writes the rules for the values of one tool, whose schema is `root`."""

    def __init__(self, rules: Rules, root: Json) -> None:
        self._rules = rules
        self._root = root
        self._literals: dict[str, str] = {}  # the rule for each schema, which may hold itself

    def members(
        self, schema: Json, member: Callable[[str, object], str], comma: str, *, sort: bool = False
    ) -> str:
        """Returns a rule for an object's keys, in order. `member` takes a key's rule and schema."""
        required = schema.get("required", [])
        others = schema.get("additionalProperties", True)
        declared = dict.fromkeys(required, others) | schema.get("properties", {})
        if "properties" in schema:
            declared = schema["properties"] | declared

        # Going backwards, these match the keys from one on: with a comma first, and without.
        rest = ""
        first = ""
        if others is not False and not declared:
            any_member = self._rules.add(member(_ANY_KEY, others))
            first = f"({any_member} ({literal(comma)} {any_member})*)?"
        for key in reversed(sorted(declared) if sort else list(declared)):
            if declared[key] is False and key not in required:
                continue
            own = self._rules.add(member(literal(key), declared[key]))
            if key in required:
                first = self._rules.add(f"{own} {rest}")
                rest = self._rules.add(f"{literal(comma)} {own} {rest}")
            else:
                first = self._rules.add(f"{own} {rest} | {first}" if first else f"({own} {rest})?")
                rest = self._rules.add(f"({literal(comma)} {own})? {rest}")
        return first

    def tagged(self, tags: Tags, key: str, schema: object) -> str:
        before_text = literal(tags.before_value + tags.padding)
        before_json = literal((tags.before_json or tags.before_value) + tags.padding)
        end = tags.padding + tags.after_value
        choices = []
        for branch in self._branches(schema):
            if text := self._bare_string(branch, end, forbidden=tags.after_value):
                choices.append(f"{before_text} {text}")
            else:
                choices.append(f"{before_json} {self._json(branch)} {literal(end)}")
        return f"{literal(tags.before_key)} {key} ({' | '.join(choices)}) {literal(tags.separator)}"

    def keywords(self, style: Keywords, schema: Json) -> str:
        def member(key: str, value: object) -> str:
            return f"{key} {literal(style.equals)} {self._literal(style, value)}"

        # The one template with quotes of its own also sorts the keys.
        return self.members(schema, member, style.comma, sort=style.quote is not None)

    def _literal(self, style: Keywords, schema: object) -> str:
        """Returns a rule for a value. The parser also reads JSON, which serves for any schema."""
        if style.quote is None or not isinstance(schema, dict):
            return self._json(schema)
        key = json.dumps(schema)
        if key not in self._literals:
            self._literals[key], define = self._rules.add_later()
            define(" | ".join(self._quoted(style, branch) for branch in self._branches(schema)))
        return self._literals[key]

    def _quoted(self, style: Keywords, schema: Json) -> str:
        assert style.quote
        keywords = _constraints(schema)
        if text := self._bare_string(schema, style.quote, forbidden=style.quote):
            return f"{literal(style.quote)} {text}"
        if schema.get("type") == "object" and keywords <= _OBJECT_KEYWORDS:
            return f'"{{" {self.keywords(style, schema)} "}}"'
        if schema.get("type") == "array" and keywords <= {"type", "items"}:
            item = self._literal(style, schema.get("items", {}))
            return f'"[" ({item} ({literal(style.comma)} {item})*)? "]"'
        return self._json(schema)

    def _branches(self, given: object) -> list[Json]:
        """Splits a union into its members, so that strings can be told from the rest."""
        if given is False:
            raise ValueError("a required key may have no value")
        schema = resolved(given, self._root)
        keywords = _constraints(schema)
        if keywords == {"anyOf"}:
            return [resolved(each, self._root) for each in schema["anyOf"] if each is not False]
        if isinstance(schema.get("type"), list):
            types = schema["type"]
            if "enum" in schema:
                return self._by_value(schema)
            return [schema | {"type": name} for name in types]
        if "type" not in schema and keywords & {"enum", "const"}:
            return self._by_value(schema)
        if not keywords:
            return [{"type": "string"}, {"type": ["null", "boolean", "number", "array", "object"]}]
        return [schema]

    def _by_value(self, schema: Json) -> list[Json]:
        values = schema["enum"] if "enum" in schema else [schema["const"]]
        strings = [value for value in values if isinstance(value, str)]
        others = [value for value in values if not isinstance(value, str)]
        branches = [schema | {"type": "string", "enum": strings}, schema | {"enum": others}]
        return [branch for branch in branches if branch["enum"]]

    def _bare_string(self, schema: Json, end: str, forbidden: str) -> str | None:
        """Returns a rule for a string with no escapes and its `end`, or None for other types."""
        if schema.get("type") != "string":
            return None
        if unknown := (_constraints(schema) & {"allOf", "anyOf", "oneOf", "not", "if", "$ref"}):
            raise ValueError(f"{min(unknown)} cannot be enforced on a string without quotes")

        limits = []
        if "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else schema["enum"]
            words = [literal(value + end) for value in values if isinstance(value, str)]
            limits.append(f"({' | '.join(words)})")
        patterns = [_FORMATS[schema["format"]]] if "format" in schema else []
        if "pattern" in schema:
            patterns.append(_whole(schema["pattern"]))
        if schema.keys() & {"minLength", "maxLength"}:
            patterns.append(f"(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}")
        limits += [f"(/{regex_to_lark(each, 'dw')}/ {literal(end)})" for each in patterns]

        unbroken = f"~({ANY_TEXT} {literal(forbidden)} {ANY_TEXT})"
        limits.append(f"(({ANY_TEXT} & {unbroken}) {literal(end)})")
        return self._rules.add_terminal(" & ".join(limits))

    def _json(self, schema: object) -> str:
        """Returns a rule for a value in JSON, whose schema may refer to the tool's definitions."""
        whole: Json = {"x-guidance": JSON_LAYOUT, "allOf": [schema]}
        text = json.dumps(whole)
        if '"$ref"' in text:
            whole["$defs"] = {"tool": self._root}
            text = re.sub(r'"\$ref": "#', '"$ref": "#/$defs/tool', json.dumps(whole))
        return self._rules.add(f"%json {text}")


def _whole(pattern: str) -> str:
    """Turns a pattern that is searched for into one that matches the whole text."""
    before = "" if pattern.startswith("^") else "(?s:.)*"
    is_anchored = pattern.endswith("$") and not pattern.endswith(r"\$")
    inner = pattern.removeprefix("^")
    if is_anchored:
        return f"{before}(?:{inner[:-1]})"
    return f"{before}(?:{inner})(?s:.)*"
