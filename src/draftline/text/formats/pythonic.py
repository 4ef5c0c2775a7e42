"""`<|tool_call_start|>[name(key=value)]<|tool_call_end|>`: LFM2."""

import ast
import json
import re
from collections.abc import Mapping, Sequence

from draftline.text.formats.json_list import list_rule
from draftline.text.formats.rules import Rules, Schema, literal
from draftline.text.formats.syntax import Call, CallSyntax, to_json

_NAME = re.compile(r"\s*,?\s*([\w.:/-]+)\(")
_KEY = re.compile(r"\s*,?\s*([^\s=(),]+)\s*=\s*")
_END = re.compile(r"\s*,?\s*\)")
# A string, or one character.
_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|.""", re.DOTALL)


class Pythonic(CallSyntax):
    """Names need not be Python's, and values may be JSON's, so `ast` cannot take it all."""

    openers, closer, repeats = ("<|tool_call_start|>",), "<|tool_call_end|>", False

    def parse(self, body: str, schemas: Mapping[str, Schema]) -> list[Call]:
        text, at, calls = body.strip().removeprefix("[").removesuffix("]"), 0, []
        while name := _NAME.match(text, at):
            at, arguments = name.end(), {}
            while key := _KEY.match(text, at):
                at = _end_of_value(text, key.end())
                arguments[key[1]] = _value(text[key.end() : at])
            if not (end := _END.match(text, at)):
                return []
            at = end.end()
            calls.append(Call(name[1], arguments))
        return [] if text[at:].strip() else calls

    def body(self, call: Call) -> str:
        pairs = (f"{key}={to_json(value)}" for key, value in call.arguments.items())
        return f"{call.name}({', '.join(pairs)})"

    def write(self, calls: Sequence[Call]) -> str:
        return f"{self.openers[0]}[{', '.join(map(self.body, calls))}]{self.closer}"

    def rule(self, name: str, schema: Schema, rules: Rules) -> str:
        def entry(key: str, value: object) -> str:
            return f"{literal(key + '=')} {rules.json_value(value, schema)}"

        return f'{literal(name + "(")} {rules.arguments(schema, entry, ", ")} ")"'

    def block_rule(self, call: str, several: bool) -> str:
        return list_rule(call, several)


def _end_of_value(text: str, start: int) -> int:
    depth = 0
    for token in _TOKEN.finditer(text, start):
        if not depth and token[0] in (",", ")"):
            return token.start()
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
    return len(text)


def _value(text: str) -> object:
    try:
        return json.loads(text, strict=False)
    except ValueError:
        return ast.literal_eval(text.strip().replace("\n", "\\n") if text[0] == "'" else text)
