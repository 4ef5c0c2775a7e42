"""`[TOOL_CALLS]name[ARGS]{...}`: Mistral's newer models. Some write an id between the two."""

import json
from collections.abc import Mapping

from draftline.text.formats.rules import Rules, Schema, literal
from draftline.text.formats.syntax import Call, CallSyntax, to_json


class Mistral(CallSyntax):
    openers, markers = ("[TOOL_CALLS]",), ("[ARGS]", "[CALL_ID]")

    def parse(self, body: str, schemas: Mapping[str, Schema]) -> list[Call]:
        head, arguments = body.split("[ARGS]", 1)
        return [Call(head.partition("[CALL_ID]")[0].strip(), json.loads(arguments))]

    def body(self, call: Call) -> str:
        return f"{call.name}[ARGS]{to_json(call.arguments)}"

    def rule(self, name: str, schema: Schema, rules: Rules) -> str:
        return f"{literal(name + '[ARGS]')} {rules.json(schema)}"
