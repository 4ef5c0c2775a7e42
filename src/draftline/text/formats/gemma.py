"""`<|tool_call>call:name{key:value}<tool_call|>`: Gemma 4. A token quotes its strings."""

import json
import re
from collections.abc import Mapping

from draftline.text.formats.rules import Rules, Schema, literal, resolved
from draftline.text.formats.syntax import Call, CallSyntax, to_json

_QUOTE = '<|"|>'
_DEEPEST = 2  # levels of a schema, which may refer to itself
_CALL = re.compile(r"call:([^{]+)(\{.*\})", re.DOTALL)
# A string in its quotes or in JSON's, a bare key, or Python's null, which early templates wrote.
_PART = re.compile(
    r'<\|"\|>(.*?)<\|"\|>|"(?:[^"\\]|\\.)*"|(?<=[{,])\s*([^\s"<{}\[\],:][^"<{}\[\],:]*):|None',
    re.DOTALL,
)


class Gemma(CallSyntax):
    openers, closer = ("<|tool_call>",), "<tool_call|>"
    markers, ends = (_QUOTE,), ("<|tool_response>",)

    def parse(self, body: str, schemas: Mapping[str, Schema]) -> list[Call]:
        found = _CALL.fullmatch(body.strip())
        return [Call(found[1], json.loads(_PART.sub(_as_json, found[2])))] if found else []

    def body(self, call: Call) -> str:
        return f"call:{call.name}{_written(call.arguments)}"

    def rule(self, name: str, schema: Schema, rules: Rules) -> str:
        return f"{literal(f'call:{name}')} {_object_rule(schema, schema, rules, _DEEPEST)}"


def _object_rule(schema: Schema, root: Schema, rules: Rules, depth: int) -> str:
    def entry(key: str, value: object) -> str:
        return f"{literal(key + ':')} {_value_rule(value, root, rules, depth)}"

    return f'"{{" {rules.arguments(schema, entry, ",")} "}}"'


def _value_rule(schema: object, root: Schema, rules: Rules, depth: int) -> str:
    """What has no rule here is held to JSON, which the parser takes too."""
    own = resolved(schema, root)
    if depth and own.get("type") == "object" and "properties" in own:
        return rules.add(_object_rule(own, root, rules, depth - 1))
    if (
        depth
        and own.get("type") == "array"
        and not own.keys() & {"prefixItems", "minItems", "maxItems"}
    ):
        item = rules.add(_value_rule(own.get("items"), root, rules, depth - 1))
        return rules.add(f'"[" ({item} ("," {item})*)? "]"')
    return rules.plain_value(schema, root, "", _QUOTE)


def _as_json(part: re.Match[str]) -> str:
    if part[1] is not None:
        return to_json(part[1])
    return f"{to_json(part[2].strip())}:" if part[2] else "null" if part[0] == "None" else part[0]


def _written(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return f"{_QUOTE}{value}{_QUOTE}" if isinstance(value, str) else to_json(value)
