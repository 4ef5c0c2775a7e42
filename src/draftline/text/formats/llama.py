"""Llama 3's: an answer that is `{"name": ..., "parameters": ...}`, perhaps after a tag."""

import json
from collections.abc import Mapping

from draftline.text.formats.hermes import object_rule
from draftline.text.formats.rules import Rules, Schema
from draftline.text.formats.syntax import Call, CallSyntax, call_of, to_json


class Llama(CallSyntax):
    openers, separator, ends = ("<|python_tag|>",), "; ", ("<|eom_id|>",)
    bare, repeats = True, False

    def parse(self, body: str, schemas: Mapping[str, Schema]) -> list[Call]:
        calls, decoder = [], json.JSONDecoder()
        while body := body.lstrip("; \n"):
            value, end = decoder.raw_decode(body)
            calls.append(call_of(value))
            body = body[end:]
        return calls

    def body(self, call: Call) -> str:
        return to_json({"name": call.name, "parameters": call.arguments})

    def rule(self, name: str, schema: Schema, rules: Rules) -> str:
        return object_rule(name, schema, rules, "parameters")
