"""gpt-oss's channels. A message to a function is a call, and ends the answer."""

import json
import re
from collections.abc import Mapping

from draftline.text.formats.rules import Rules, Schema, literal
from draftline.text.formats.syntax import Call, CallSyntax, to_json

FINAL = "<|channel|>final<|message|>"


class Harmony(CallSyntax):
    openers = (
        "<|channel|>commentary to=functions.",
        "<|channel|>analysis to=functions.",
        "to=functions.",
    )
    markers = ("<|channel|>", "<|message|>", "<|constrain|>", "<|start|>", "<|end|>")
    ignored = (
        FINAL,
        "<|channel|>final <|constrain|>json<|message|>",
        "<|channel|>commentary<|message|>",
        "<|start|>assistant",
        "<|end|>",
    )
    ends, repeats = ("<|call|>",), False

    def parse(self, body: str, schemas: Mapping[str, Schema]) -> list[Call]:
        header, arguments = body.split("<|message|>", 1)
        return [Call(re.split(r"[\s<]", header, maxsplit=1)[0], json.loads(arguments))]

    def body(self, call: Call) -> str:
        return f"{call.name} <|constrain|>json<|message|>{to_json(call.arguments)}"

    def rule(self, name: str, schema: Schema, rules: Rules) -> str:
        return f"{literal(name + ' <|constrain|>json<|message|>')} {rules.json(schema)}"
