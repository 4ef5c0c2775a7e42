"""`<tool_call>{"name": ..., "arguments": ...}</tool_call>`: Qwen2, Qwen3, SmolLM3 and Granite 4.
It is also what a model with no syntax of its own is asked for."""

import json
from collections.abc import Mapping

from draftline.text.formats.rules import Rules, Schema, literal
from draftline.text.formats.syntax import Call, CallSyntax, call_of, to_json


class Hermes(CallSyntax):
    openers, closer, separator = ("<tool_call>",), "</tool_call>", "\n"

    def parse(self, body: str, schemas: Mapping[str, Schema]) -> list[Call]:
        return [call_of(json.loads(body))]

    def body(self, call: Call) -> str:
        return f"\n{to_json(call._asdict())}\n"

    def rule(self, name: str, schema: Schema, rules: Rules) -> str:
        return rf'"\n" {object_rule(name, schema, rules)} "\n"'


def object_rule(name: str, schema: Schema, rules: Rules, key: str = "arguments") -> str:
    opening = f'{{"name": {to_json(name)}, "{key}": '
    return f'{literal(opening)} {rules.json(schema)} "}}"'
