"""Builds a Lark grammar, as llguidance reads them, a rule at a time."""

import json
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from draftline.errors import UsageError
from draftline.text.formats import schemas
from draftline.text.formats.schemas import Schema

ANY_TEXT = r"/(.|\n)*/"

JsonRule = Callable[[Schema, set[str]], str]
"""Gives the rule for a schema's values as JSON, and adds to the set what it cannot enforce."""

_MAX_JSON_BYTES = 4 << 20  # each argument's rule holds all that the argument refers to
_BEGINS_BARE = r"""/[^\s'"](.|\n)*/"""
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_STRING_KEYWORDS = {"type", "enum", "minLength", "maxLength", "pattern"}
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|(?<!\\)(?:\\\\)*\\[1-9bBk]")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    escaped = re.sub(r"(\\.)|[/\n]", lambda found: found[1] or rf"\x{ord(found[0]):02x}", pattern)
    return f"/{escaped}/"


def is_regular(pattern: object) -> bool:
    """Whether it has no lookaround, word boundary or backreference, which llguidance lacks."""
    return isinstance(pattern, str) and not _NOT_REGULAR.search(pattern)


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


class Keys(NamedTuple):
    """How a syntax writes the keys of an object."""

    before: str
    after: str
    character: str
    """A regex for one character of a key that needs no quotes."""

    def spell(self, key: str) -> str:
        is_bare = re.fullmatch(f"{self.character}+", key) and key == key.strip(" \t\n'\"")
        return self.before + (key if is_bare or self.before else literal(key)) + self.after


class Rules:
    def __init__(self, json_rule: JsonRule) -> None:
        self._json_rule, self._names = json_rule, dict[tuple[str, str], str]()
        self._recursive: dict[str, str] = {}
        self._json_bytes = 0
        self.unenforced: set[str] = set()
        """The keywords that the rules so far leave out."""

    def grammar(self, start: str) -> str:
        rules = (f"{name}{flag}: {body}" for (body, flag), name in self._names.items())
        return "\n".join([f"start: {start}", *rules])

    def add(self, body: str, flag: str = "") -> str:
        """Returns the rule's name."""
        return self._names.setdefault((body, flag), f"rule{len(self._names)}")

    def terminal(self, body: str) -> str:
        """The same for a body that may use `&` and `~`."""
        return self._names.setdefault((body, ""), f"TERMINAL{len(self._names)}")

    def recursive(self, key: str, body: Callable[[], str]) -> str:
        """The same for a body that may ask for its own `key` again."""
        if key not in self._recursive:
            self._recursive[key] = name = f"recursive{len(self._recursive)}"
            self._names[f"{body()} // {name}", ""] = name  # the comment keeps equal bodies apart
        return self._recursive[key]

    def json(self, schema: Schema) -> str:
        rule = self._json_rule(schema, self.unenforced)
        self._json_bytes += len(rule)
        if self._json_bytes > _MAX_JSON_BYTES:
            raise UsageError("the schema is too large to be enforced; simplify it")
        return self.add(rule)

    def json_value(self, schema: object, root: Schema) -> str:
        """For a part of `root`."""
        return self.json(schemas.standalone(schema, root))

    def until(self, end: str) -> str:
        """Any text, up to and including the first `end`."""
        return self.add(f"{ANY_TEXT} {literal(end)}", "[lazy]")

    def raw_string(self, schema: Schema, end: str) -> str:
        """A string with nothing escaped, and then `end`."""
        self.leave_out(schema, _STRING_KEYWORDS)
        if values := [value for value in schemas.choices(schema) if isinstance(value, str)]:
            return either(literal(value + end) for value in values)
        low, high, limits = schema.get("minLength", 0), schema.get("maxLength", ""), []
        if (low, high) != (0, ""):
            limits.append(regex(rf"(.|\n){{{low},{high}}}"))
        if is_regular(pattern := schema.get("pattern")):
            limits.append(_whole_string(str(pattern)))
        elif pattern is not None:
            self.unenforced.add("pattern")
        if not limits:
            return self.until(end)
        text = self.terminal(" & ".join([*limits, f"~({ANY_TEXT} {literal(end)} {ANY_TEXT})"]))
        return self.add(f"{text} {literal(end)}", "[lazy]")

    def members(
        self,
        schema: Schema,
        keys: Keys,
        value: Callable[[object], str],
        separator: str = "",
        order: Callable[[Iterable[str]], Iterable[str]] = list,
    ) -> str:
        """An object's properties in order, with any that are not required left out at will.
        `value` gives the rule for what follows a key."""
        self.leave_out(schema, _OBJECT_KEYWORDS)
        known, required = schemas.properties(schema), set(schemas.required(schema))
        gap = literal(separator) if separator else ""
        first = later = '""'  # the rest, with no member before it and with one
        if (others := schema.get("additionalProperties", not known)) is not False:
            unlisted = "".join(f" & ~{literal(key)}" for key in known)
            key = self.terminal(f"{regex(keys.character + '+')} & {_BEGINS_BARE}{unlisted}")
            opening = self.terminal(f"{literal(keys.before)} {key} {literal(keys.after)}")
            own = self.add(f"{opening} {value(others)}")
            later = self.add(f"({gap} {own})*")
            first = self.add(f"({own} {later})?")
        for key in reversed([*order(known)]):
            own = self.add(f"{literal(keys.spell(key))} {value(known[key])}")
            is_required = key in required
            first = self.add(f"{own} {later}" + ("" if is_required else f" | {first}"))
            later = self.add(f"({gap} {own}){'' if is_required else '?'} {later}")
        return first

    def leave_out(self, schema: Schema, enforced: set[str]) -> None:
        """Notes the keywords of `schema` that would constrain its type, and are not `enforced`."""
        self.unenforced |= schemas.constraints(schema) - enforced


def _whole_string(pattern: str) -> str:
    """A schema's pattern may match anywhere. This allows no more, even if it has alternatives."""
    start, rest = ("", pattern[1:]) if pattern.startswith("^") else (r"(.|\n)*", pattern)
    is_anchored = re.search(r"(?<!\\)(\\\\)*\$\Z", rest)
    return regex(f"{start}({rest[:-1]})" if is_anchored else rf"{start}({rest})(.|\n)*")
