"""`<tool_call>name<arg_key>key</arg_key><arg_value>value</arg_value>...`: GLM."""

import re
from collections.abc import Mapping

from draftline.text.formats.qwen_xml import entries
from draftline.text.formats.rules import Rules, Schema, literal
from draftline.text.formats.syntax import Call, CallSyntax, as_text, typed

_ARGUMENT = re.compile(
    r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>\s*(?=<arg_key>|\Z)", re.DOTALL
)


class Glm(CallSyntax):
    openers, closer, ends = ("<tool_call>",), "</tool_call>", ("<|observation|>",)
    markers = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")

    def parse(self, body: str, schemas: Mapping[str, Schema]) -> list[Call]:
        head = body.partition("<arg_key>")[0]
        name, pairs = head.strip(), entries(_ARGUMENT, body[len(head) :])
        return [Call(name, {key: typed(text, schemas[name], key) for key, text in pairs})]

    def body(self, call: Call) -> str:
        return call.name + "".join(
            f"<arg_key>{key}</arg_key><arg_value>{as_text(value)}</arg_value>"
            for key, value in call.arguments.items()
        )

    def rule(self, name: str, schema: Schema, rules: Rules) -> str:
        def entry(key: str, value: object) -> str:
            opening = rf'{literal(f"<arg_key>{key}</arg_key>")} "\n"? "<arg_value>"'
            return rf'{opening} {rules.plain_value(value, schema, "</arg_value>")} "\n"?'

        return rf'{literal(name)} "\n"? {rules.arguments(schema, entry)}'
