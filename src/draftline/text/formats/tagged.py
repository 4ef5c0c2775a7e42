"""Arguments between tags, where a string is its own text and only the schema says what is one."""

import ast
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from draftline.text.conversation import Function
from draftline.text.formats import schemas
from draftline.text.formats.forms import Form
from draftline.text.formats.reader import Call, Reader, Reading, Sink
from draftline.text.formats.rules import Keys, Rules, either, literal
from draftline.text.formats.schemas import Schema
from draftline.text.formats.values import ValueReader, as_text, in_string, scalar, to_json

_KEY_CHARACTER = r"[^<>\n]"
_KEY = re.compile(_KEY_CHARACTER + "*")
_LONGEST_WORD = 64  # of the values that may be a number, a boolean or null


@dataclass(frozen=True)
class TaggedArguments(Form):
    key: tuple[str, str]
    value: tuple[str, str]
    """Each is what stands before and after. A value's line breaks there are no part of it."""
    then: str
    """What follows the last argument."""
    gap: str = '""'
    """A rule for the white space that may stand before a value's tag, a key's, or `then`."""

    def write(self, call: Call) -> str:
        pairs = call.arguments.items()
        return "".join(key.join(self.key) + as_text(value).join(self.value) for key, value in pairs)

    def rule(self, function: Function, rules: Rules) -> str:
        root, (opening, end) = function.schema, self.value

        def options(schema: object) -> Iterator[str]:
            for branch in schemas.branches(schema, root):
                if _is_raw(branch):
                    yield rules.raw_string(branch, end)
                else:
                    yield f"{rules.json_value(branch, root)} {literal(end)}"

        def value(schema: object) -> str:
            return f"{self.gap} {literal(opening)} {either(options(schema))} {self.gap}"

        keys = Keys(*self.key, _KEY_CHARACTER)
        objects = (rules.members(own, keys, value) for own in schemas.branches(root, root))
        return f"{self.gap} {either(objects)}"

    def read(self, reader: Reader) -> Reading[None]:
        function, before = reader.functions.get(reader.name), "{"
        while (yield from reader.accept(self.key[0])):
            key = yield from reader.run(_KEY)
            yield from reader.expect(self.key[1])
            yield from reader.expect(self.value[0])
            if self.value[0].endswith("\n") and (yield from reader.is_at("\n")):
                reader.take(1)
            reader.add_arguments(f"{before}{to_json(key)}: ")
            root = function.schema if function else {}
            yield from self._read_value(reader, schemas.argument_branches(key, root))
            before = ", "

    def _read_value(self, reader: Reader, branches: list[Schema]) -> Reading[None]:
        types = {branch.get("type") for branch in branches if isinstance(branch.get("type"), str)}
        may_nest = not types or not types.isdisjoint({"array", "object"})
        first = yield from reader.peek()
        is_nested = may_nest and first in ("[", "{", "(", " ", "\n")
        if is_nested and first.strip() and types and "string" not in types:
            yield from ValueReader(reader, reader.add_arguments).value()
            return (yield from reader.expect(self.value[1]))
        held: list[str] = []
        is_string, length = False, 0
        longest = _LONGEST_WORD if any(map(_is_raw, branches)) else math.inf

        def take(text: str) -> None:
            """Holds the text back for as long as it could be anything but a string."""
            nonlocal is_string, length
            held.append(text)
            length += len(text)
            if not is_string and not is_nested and (types == {"string"} or length > longest):
                is_string = True
                reader.add_arguments('"')
            if is_string:
                reader.add_arguments(in_string("".join(held)))
                held.clear()

        yield from self._read_text(reader, take)
        reader.add_arguments('"' if is_string else _typed("".join(held), branches))

    def _read_text(self, reader: Reader, sink: Sink) -> Reading[None]:
        """The closing tag may stand in the text too, unless the next tag follows it."""
        ends = {self.value[1].rstrip(), self.value[1].strip()}
        while True:
            end = yield from reader.until(ends, sink)
            end += yield from reader.spaces()
            if (yield from reader.is_at(self.key[0], self.then)) or not reader.text:
                return
            sink(end)


def _typed(text: str, branches: list[Schema]) -> str:
    """Returns JSON. Where the schema allows a string and a number too, the text stays as it is."""
    as_json = scalar(text.strip()) if text.strip()[:1] not in ('"', "[", "{") else _nested(text)
    kind = schemas.type_of(json.loads(as_json)) if as_json else "string"
    types = [branch.get("type") for branch in branches]
    if (
        as_json and kind == "string"
    ):  # it is in quotes, as the grammar has any value that is not raw
        return to_json(text) if any(map(_is_raw, branches)) else as_json
    may_be_string = any(schemas.takes_string(branch, text) for branch in branches)
    is_preferred = kind in ("null", "array", "object") and kind in types
    return as_json if as_json and (is_preferred or not may_be_string) else to_json(text)


def _is_raw(branch: Schema) -> bool:
    """Whether a value of this branch may be written as a string with no quotes."""
    return branch.get("type") == "string" or not ("type" in branch or schemas.constraints(branch))


def _nested(text: str) -> str | None:
    for read in json.loads, ast.literal_eval:  # some templates show Python's repr
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            as_json = json.dumps(read(text.strip()), ensure_ascii=False, allow_nan=False)
            return as_json.encode(errors="replace").decode()
    return None
