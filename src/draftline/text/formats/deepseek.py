"""DeepSeek-R1's and its distils': a name, and then JSON in a code fence."""

import json
from collections.abc import Mapping

from draftline.text.formats.rules import Rules, Schema, literal
from draftline.text.formats.syntax import Call, CallSyntax, to_json


def marker(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_KIND = "function" + marker("tool sep")


class DeepSeek(CallSyntax):
    openers, closer, separator = (marker("tool call begin"),), marker("tool call end"), "\n"
    markers = (marker("tool sep"),)
    ignored = (marker("tool calls begin"), marker("tool calls end"))
    around = ignored

    def parse(self, body: str, schemas: Mapping[str, Schema]) -> list[Call]:
        name, fenced = body.strip().removeprefix(_KIND).split("\n", 1)
        return [Call(name, json.loads(fenced.removeprefix("```json").removesuffix("```")))]

    def body(self, call: Call) -> str:
        return f"{_KIND}{call.name}\n```json\n{to_json(call.arguments)}\n```"

    def rule(self, name: str, schema: Schema, rules: Rules) -> str:
        opening = f"{_KIND}{name}\n```json\n"
        return rf'{literal(opening)} {rules.json(schema)} "\n```"'
