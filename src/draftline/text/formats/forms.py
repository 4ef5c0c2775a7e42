"""The pieces that a call's syntax is made of. Each is written, read and held to a grammar by one
class, so that the three cannot disagree.

The reader is lenient where that loses nothing: about white space, quotes and the order of keys.
The grammar allows one way to write each value.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

from draftline.text.conversation import Function
from draftline.text.formats import schemas
from draftline.text.formats.reader import Call, MalformedError, Reader, Reading
from draftline.text.formats.rules import Keys, Rules, either, literal, regex
from draftline.text.formats.schemas import Schema
from draftline.text.formats.values import BARE_KEYS, ValueReader, to_json

_NAME = re.compile(r"[\w.:/-]*")
_KEYWORDS, _BARE = Keys("", "=", BARE_KEYS["="]), Keys("", ":", BARE_KEYS[":"])
_LONGEST_HEADER = 100
_ARRAY_KEYWORDS = {"items", "minItems", "maxItems"}


class Form(ABC):
    @abstractmethod
    def write(self, call: Call) -> str: ...

    @abstractmethod
    def read(self, reader: Reader) -> Reading[None]: ...

    @abstractmethod
    def rule(self, function: Function, rules: Rules) -> str:
        """A Lark expression for it, in a call to this function."""


@dataclass(frozen=True)
class Name(Form):
    """The function's name, between two texts."""

    before: str = ""
    after: str = ""

    def write(self, call: Call) -> str:
        return self.before + call.name + self.after

    def read(self, reader: Reader) -> Reading[None]:
        yield from reader.expect(self.before)
        yield from reader.spaces()
        reader.name = yield from reader.run(_NAME)
        yield from reader.expect(self.after)

    def rule(self, function: Function, rules: Rules) -> str:
        return literal(self.write(Call(function.name, {})))


@dataclass(frozen=True)
class Text(Form):
    text: str

    def write(self, call: Call) -> str:
        return self.text

    def read(self, reader: Reader) -> Reading[None]:
        return reader.expect(self.text)

    def rule(self, function: Function, rules: Rules) -> str:
        return literal(self.text)


@dataclass(frozen=True)
class Header(Form):
    """A few words that mean nothing to the client, and then a marker."""

    usual: str
    pattern: str
    end: str

    def write(self, call: Call) -> str:
        return self.usual + self.end

    def read(self, reader: Reader) -> Reading[None]:
        skipped = 0

        def skip(text: str) -> None:
            nonlocal skipped
            if (skipped := skipped + len(text)) > _LONGEST_HEADER:
                raise MalformedError

        yield from reader.until([self.end], skip)

    def rule(self, function: Function, rules: Rules) -> str:
        return rules.terminal(f"{regex(self.pattern)} {literal(self.end)}")


class JsonArguments(Form):
    def write(self, call: Call) -> str:
        return to_json(call.arguments)

    def read(self, reader: Reader) -> Reading[None]:
        yield from reader.expect("{")
        yield from ValueReader(reader, reader.add_arguments).members("}", ":")

    def rule(self, function: Function, rules: Rules) -> str:
        return rules.json(function.schema)


@dataclass(frozen=True)
class JsonCall(Form):
    """`{"name": ..., "arguments": {...}}`"""

    key: str = "arguments"
    is_unmarked: bool = False
    """If so, an object that has a name and no arguments is a call only if the name is listed."""

    def write(self, call: Call) -> str:
        return to_json({"name": call.name, self.key: call.arguments})

    def read(self, reader: Reader) -> Reading[None]:
        others: dict[str, object] = {}
        is_streamed = False
        yield from reader.expect("{")
        while True:
            pieces: list[str] = []
            key = yield from ValueReader(reader, pieces.append).key()
            key = "arguments" if key == "parameters" else key
            yield from reader.expect(":")
            is_next = key == "arguments" and reader.name and not is_streamed
            if is_next and (is_streamed := (yield from reader.accept("{"))):
                yield from ValueReader(reader, reader.add_arguments).members("}", ":")
            else:
                yield from ValueReader(reader, pieces.append).value()
                others.setdefault(key, json.loads("".join(pieces)))
                reader.name = name if isinstance(name := others.get("name"), str) else ""
            if not (yield from reader.accept(",")):
                break
        yield from reader.expect("}")
        if not is_streamed:
            self._add_whole(reader, others.get("arguments"))

    def _add_whole(self, reader: Reader, arguments: object) -> None:
        """They came before the name, or as a string of JSON, or not at all."""
        if arguments is None and (reader.name in reader.functions or not self.is_unmarked):
            return
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        except (ValueError, RecursionError):
            raise MalformedError from None
        if not isinstance(arguments, dict):
            raise MalformedError
        reader.add_arguments(text[:-1].encode(errors="replace").decode())

    def rule(self, function: Function, rules: Rules) -> str:
        opening = f'{{"name": {to_json(function.name)}, "{self.key}": '
        return f'{literal(opening)} {rules.json(function.schema)} "}}"'


class KeywordArguments(Form):
    """`(key=value, ...)`, with values in JSON or in Python's notation."""

    def write(self, call: Call) -> str:
        pairs = (_KEYWORDS.spell(key) + to_json(value) for key, value in call.arguments.items())
        return f"({', '.join(pairs)})"

    def read(self, reader: Reader) -> Reading[None]:
        yield from reader.expect("(")
        yield from ValueReader(reader, reader.add_arguments, is_python=True).members(")", "=")

    def rule(self, function: Function, rules: Rules) -> str:
        root = function.schema
        objects = (
            rules.members(own, _KEYWORDS, lambda value: rules.json_value(value, root), ", ")
            for own in schemas.branches(root, root)
        )
        return f'"(" {either(objects)} ")"'


@dataclass(frozen=True)
class QuotedArguments(Form):
    """`{key:value,...}` with sorted, bare keys, and strings between two special tokens."""

    quote: str

    def write(self, call: Call) -> str:
        return self._written(call.arguments)

    def _written(self, value: object) -> str:
        if isinstance(value, dict):
            pairs = (_BARE.spell(key) + self._written(value[key]) for key in _sorted(value))
            return f"{{{','.join(pairs)}}}"
        if isinstance(value, list):
            return f"[{','.join(map(self._written, value))}]"
        return f"{self.quote}{value}{self.quote}" if isinstance(value, str) else to_json(value)

    def read(self, reader: Reader) -> Reading[None]:
        yield from reader.expect("{")
        yield from ValueReader(reader, reader.add_arguments, self.quote).members("}", ":")

    def rule(self, function: Function, rules: Rules) -> str:
        root = function.schema

        def value(schema: object) -> str:
            key = f"{function.name} {to_json(schema)}"
            return rules.recursive(key, lambda: either(map(branch, schemas.branches(schema, root))))

        def branch(schema: Schema) -> str:
            kind, keywords = schema.get("type"), schemas.constraints(schema)
            if values := schemas.choices(schema):
                return either(literal(self._written(choice)) for choice in values)
            if kind is None and not keywords:
                return either(branch({**schema, "type": name}) for name in schemas.TYPES)
            if kind == "string":
                return f"{literal(self.quote)} {rules.raw_string(schema, self.quote)}"
            if kind == "object" and keywords <= {"properties", "required", "additionalProperties"}:
                return f'"{{" {rules.members(schema, _BARE, value, ",", _sorted)} "}}"'
            if kind == "array" and keywords - {"uniqueItems"} <= _ARRAY_KEYWORDS:
                rules.leave_out(schema, _ARRAY_KEYWORDS)
                return _array_rule(schema, value(schema.get("items")))
            return rules.json_value(schema, root)  # which the reader takes too

        return value(root)


def _sorted(keys: Iterable[str]) -> list[str]:
    return sorted(keys, key=str.lower)  # as Jinja's dictsort does


def _array_rule(schema: Schema, item: str) -> str:
    low, high = schema.get("minItems", 0), schema.get("maxItems")
    if not isinstance(low, int) or not isinstance(high, int | None) or high == 0:
        return '"[]"'
    more = f"{{{max(low - 1, 0)},{'' if high is None else high - 1}}}"
    items = item if high == 1 else f'{item} ("," {item}){more}'
    return f'"[" ({items}){"" if low else "?"} "]"'
