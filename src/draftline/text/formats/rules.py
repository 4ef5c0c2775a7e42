"""Builds a Lark grammar, as llguidance reads them, a rule at a time."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from draftline.logger import log

Schema = Mapping[str, Any]

ANY_TEXT = r"/(.|\n)*/"
_ANNOTATIONS = {"type", "title", "description", "default", "examples", "anyOf", "$ref"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def resolved(schema: object, root: Schema) -> Schema:
    if not isinstance(schema, Mapping):
        return {}
    *_, group, name = ["", "", *str(schema.get("$ref")).split("/")]
    known = root.get(group)
    target = known.get(name) if isinstance(known, Mapping) else None
    return target if isinstance(target, Mapping) else schema


def _branches(schema: object, root: Schema) -> list[Schema]:
    schema = resolved(schema, root)
    options = schema.get("anyOf") or schema.get("oneOf")
    return [resolved(option, root) for option in options] if isinstance(options, list) else [schema]


def types_of(schema: object, root: Schema) -> list[str]:
    types = list[str]()
    for branch in _branches(schema, root):
        given = branch.get("type", [])
        types += given if isinstance(given, list) else [given]
        types += ["string"] * any(isinstance(value, str) for value in _choices(branch))
    return types


def _choices(schema: Schema) -> list[Any]:
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    return choices if isinstance(choices, list) else []


class Rules:
    def __init__(self, json_rule: Callable[[Schema], str], *, warns: bool = True) -> None:
        """If it `warns`, it logs what it cannot enforce."""
        self._warns = warns
        self._json_rule, self._names = json_rule, dict[tuple[str, str], str]()

    def grammar(self, start: str) -> str:
        rules = (f"{name}{flag}: {body}" for (body, flag), name in self._names.items())
        return "\n".join([f"start: {start}", *rules])

    def add(self, body: str, flag: str = "") -> str:
        """Returns the rule's name."""
        return self._names.setdefault((body, flag), f"rule{len(self._names)}")

    def json(self, schema: Schema) -> str:
        return self.add(self._json_rule(schema))

    def until(self, end: str) -> str:
        """Any text, up to and including the first `end`."""
        return self.add(f"{ANY_TEXT} {literal(end)}", "[lazy]")

    def arguments(
        self, schema: Schema, entry: Callable[[str, object], str], separator: str = ""
    ) -> str:
        """The properties in order, with any that are not required left out at will. `entry` gives
        the expression for one, from its name and its schema."""
        properties, required = schema.get("properties"), schema.get("required")
        gap = literal(separator) if separator else ""
        first = later = '""'  # the rest, with no entry before it and with one
        for key, value in reversed(
            properties.items() if isinstance(properties, dict) else {}.items()
        ):
            own, is_required = (
                self.add(entry(key, value)),
                isinstance(required, list) and key in required,
            )
            first = self.add(f"{own} {later}" + ("" if is_required else f" | {first}"))
            later = self.add(f"({gap} {own}){'' if is_required else '?'} {later}")
        return first

    def json_value(self, schema: object, root: Schema) -> str:
        shared = {key: root[key] for key in ("$defs", "definitions") if key in root}
        return self.json(shared | dict(schema) if isinstance(schema, Mapping) else {})

    def plain_value(self, schema: object, root: Schema, end: str, quote: str = "") -> str:
        """A value and then `end`. A string is its own text, within `quote` if there is one."""
        if "string" not in types_of(schema, root):
            return f"{self.json_value(schema, root)} {literal(end)}"
        options = []
        for branch in _branches(schema, root):
            if "string" in types_of(branch, root):
                options.append(f"{literal(quote)} {self._string(branch, quote + end)}")
            else:
                options.append(f"{self.json_value(branch, root)} {literal(end)}")
        return f"({' | '.join(options)})"

    def _string(self, schema: Schema, end: str) -> str:
        if choices := [value for value in _choices(schema) if isinstance(value, str)]:
            return f"({' | '.join(literal(choice + end) for choice in choices)})"
        low, high = schema.get("minLength", 0), schema.get("maxLength")
        if self._warns and (others := schema.keys() - _ANNOTATIONS - {"minLength", "maxLength"}):
            names = ", ".join(sorted(others))
            log.warning("a call's strings are enforced except for: %.300s; validate them", names)
        if isinstance(low, int) and isinstance(high, int):
            return self.add(f"/[^<]{{{low},{high}}}/ {literal(end)}", "[lazy]")
        if isinstance(low, int) and low:
            return self.add(rf"/(.|\n){{{low},}}/ {literal(end)}", "[lazy]")
        return self.until(end)
