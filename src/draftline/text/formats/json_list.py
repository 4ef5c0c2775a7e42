"""A JSON list of calls after one marker: Granite 3, Phi-4-mini, and the older Mistral models."""

import json
from collections.abc import Mapping, Sequence

from draftline.text.formats.hermes import object_rule
from draftline.text.formats.rules import Rules, Schema
from draftline.text.formats.syntax import Call, CallSyntax, call_of, to_json


class JsonList(CallSyntax):
    repeats = False

    def __init__(self, openers: tuple[str, ...], closer: str = "") -> None:
        self.openers, self.closer = openers, closer

    def parse(self, body: str, schemas: Mapping[str, Schema]) -> list[Call]:
        calls = json.loads(body)
        return [*map(call_of, calls if isinstance(calls, list) else [calls])]

    def body(self, call: Call) -> str:
        return to_json(call._asdict())

    def write(self, calls: Sequence[Call]) -> str:
        return f"{self.openers[0]}[{', '.join(map(self.body, calls))}]{self.closer}"

    def rule(self, name: str, schema: Schema, rules: Rules) -> str:
        return object_rule(name, schema, rules)

    def block_rule(self, call: str, several: bool) -> str:
        return list_rule(call, several)


def list_rule(call: str, several: bool) -> str:
    return f'"[" {call}' + (f' (", " {call})*' if several else "") + ' "]"'
