"""What a family's syntax for tool calls provides."""

import ast
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from draftline.text.formats.rules import Rules, Schema, types_of


class Call(NamedTuple):
    name: str
    arguments: Any


class CallSyntax(ABC):
    """A block is an opener, a body that holds one or more calls, and the closer."""

    openers: tuple[str, ...]
    """The first is the usual one."""
    closer = ""
    """With none, a block ends at the next opener, or with the answer."""
    separator = ""
    """Between blocks."""
    around: tuple[str, str] = ("", "")
    """Before the first block, and after the last."""
    markers: tuple[str, ...] = ()
    """Any others that may be special tokens."""
    ignored: tuple[str, ...] = ()
    """Markup outside blocks, which is no part of the content."""
    ends: tuple[str, ...] = ()
    """Tokens that end an answer that has calls."""
    bare = False
    """An answer that begins with `{` is a block's body, and no opener is written."""
    repeats = True
    """Whether an answer may have more than one block."""

    @abstractmethod
    def parse(self, body: str, schemas: Mapping[str, Schema]) -> list[Call]:
        """It may raise anything that bad JSON does. `schemas` are by function."""

    @abstractmethod
    def body(self, call: Call) -> str: ...

    @abstractmethod
    def rule(self, name: str, schema: Schema, rules: Rules) -> str:
        """A Lark expression for `body`, where it calls this function."""

    def block_rule(self, call: str, several: bool) -> str:
        """The expression for a block's body, from that for one call."""
        return call

    def write(self, calls: Sequence[Call]) -> str:
        opener = "" if self.bare else self.openers[0]
        blocks = (opener + self.body(call) + self.closer for call in calls)
        return self.separator.join(blocks).join(self.around)


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def as_text(value: object) -> str:
    return value if isinstance(value, str) else to_json(value)


def call_of(value: Any) -> Call:
    """From an object with a name and arguments."""
    arguments = value.get("arguments", value.get("parameters", {}))
    return Call(value["name"], json.loads(arguments) if isinstance(arguments, str) else arguments)


def typed(text: str, schema: Schema, key: str) -> Any:
    """An argument that is written with no quotes, as the type that its function's schema gives."""
    types = types_of(schema.get("properties", {}).get(key), schema)
    if "null" in types and text in ("null", "None"):
        return None
    for read in (json.loads, ast.literal_eval) if "string" not in types else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return read(text.strip())
    return text
