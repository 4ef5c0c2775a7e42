"""`<tool_call><function=name><parameter=key>value</parameter>...`: Qwen3.5 and Qwen3-Coder."""

import json
import re
from collections.abc import Iterator, Mapping

from draftline.text.formats.rules import Rules, Schema, literal
from draftline.text.formats.syntax import Call, CallSyntax, as_text, call_of, typed

_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(
    r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL
)


class QwenXml(CallSyntax):
    openers, closer, separator = ("<tool_call>",), "</tool_call>", "\n"

    def parse(self, body: str, schemas: Mapping[str, Schema]) -> list[Call]:
        if not (found := _FUNCTION.fullmatch(body.strip())):
            return [call_of(json.loads(body))]
        name, pairs = found[1], entries(_PARAMETER, found[2])
        return [Call(name, {key: typed(text, schemas[name], key) for key, text in pairs})]

    def body(self, call: Call) -> str:
        parameters = (
            f"<parameter={key}>\n{as_text(value)}\n</parameter>\n"
            for key, value in call.arguments.items()
        )
        return f"\n<function={call.name}>\n{''.join(parameters)}</function>\n"

    def rule(self, name: str, schema: Schema, rules: Rules) -> str:
        def entry(key: str, value: object) -> str:
            opening, end = f"<parameter={key}>\n", "\n</parameter>\n"
            return f"{literal(opening)} {rules.plain_value(value, schema, end)}"

        opening = f"\n<function={name}>\n"
        return rf'{literal(opening)} {rules.arguments(schema, entry)} "</function>\n"'


def entries(pattern: re.Pattern[str], text: str) -> Iterator[tuple[str, str]]:
    """The keys and values that make up all of `text`."""
    start, text = 0, text.strip()
    while start < len(text):
        if not (found := pattern.match(text, start)):
            raise ValueError("not an argument")
        yield found[1], found[2]
        start = found.end()
