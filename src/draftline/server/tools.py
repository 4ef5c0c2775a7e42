"""Tool calls, as `<tool_call>{"name": ..., "arguments": ...}</tool_call>` in a model's text."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from draftline.sampling.grammar import json_rule
from draftline.server.errors import ApiError, unsupported
from draftline.server.schema import Chat, Function, Message, Tool, ToolCall, text_of
from draftline.text.chat import ChatTemplate
from draftline.text.output_parser import CLOSE, OPEN

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class ToolUse:
    """What one request asks of a template that may or may not know about tools."""

    def __init__(self, body: Chat, template: ChatTemplate) -> None:
        self._body, self._template = body, template
        choice, functions = body.tool_choice, [tool.function for tool in body.tools]
        if isinstance(choice, Tool):
            functions = [it for it in functions if it.name == choice.function.name][:1]
        self.functions = [] if choice == "none" else functions
        """Those that may be called."""
        self.forced = choice not in ("none", "auto")
        self._fluent = template.mentions(OPEN) and template.mentions("tools")
        if self.forced and not functions:
            raise ApiError(
                400, "tool_choice asks for a function that is not in tools; add it", "tool_choice"
            )
        if self.functions and not self.forced and not self._fluent:
            raise unsupported(
                "tool_choice",
                f"auto needs a chat template that uses {OPEN}, "
                "so set it to required, a function or none",
            )

    @property
    def one_call(self) -> bool:
        body = self._body
        return not (body.parallel_tool_calls and self._fluent) or isinstance(body.tool_choice, Tool)

    def conversation(self) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """The messages and the variables for the template. What it would drop goes in as text."""
        messages = [self._message(it) for it in self._body.messages]
        if not self.functions:
            return messages, {}
        tools = [
            {
                "type": "function",
                "function": it.function.model_dump(exclude={"strict"}, exclude_none=True),
            }
            for it in self._body.tools
        ]
        if self._template.mentions("tools"):
            return messages, {"tools": tools}
        listed = "\n".join(json.dumps(it["function"], ensure_ascii=False) for it in tools)
        note = f"Answer by calling one of these functions, with its arguments as JSON:\n{listed}"
        # Not every template takes a system message.
        first, *rest = messages
        return [first | {"content": f"{note}\n\n{first['content']}"}, *rest], {}

    def grammar(self, schema: Mapping[str, Any] | None) -> str | None:
        """`schema` is for an answer that is no call. None leaves the model free."""
        strict = any(it.strict for it in self.functions)
        if not self.functions or not (self.forced or strict or schema is not None):
            return None
        calls = f'"{OPEN}" call' + ("" if self.one_call else f' ("\\n{OPEN}" call)*')
        if self.forced:
            rules = [f"start: {calls}"]
        elif schema is not None:
            rules = [f"start: {calls} | answer", f"answer: {json_rule(schema)}"]
        else:
            rules = ["start: (lead call)* TEXT", f'lead[lazy]: TEXT "{OPEN}"', r"TEXT: /(.|\n)*/"]
        return "\n".join([*rules, *_call_rules(self.functions)])

    def _message(self, message: Message) -> dict[str, Any]:
        role, content = message.role, text_of(message.content)
        calls = [_as_template_takes(it) for it in message.tool_calls]
        given = message.model_dump(
            include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True
        )
        if self._template.mentions("tool_calls"):
            given |= {"tool_calls": calls} if calls else {}
        else:
            written = (json.dumps(it["function"], ensure_ascii=False) for it in calls)
            content += "".join(f"{OPEN}\n{it}\n{CLOSE}" for it in written)
            if role == "tool":
                role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
        return {"role": "system" if role == "developer" else role, "content": content} | given


def _call_rules(functions: Sequence[Function]) -> list[str]:
    names = [f"function{index}" for index in range(len(functions))]
    rules = [f'call: "\\n" ({" | ".join(names)}) "}}\\n{CLOSE}"']
    for name, function in zip(names, functions, strict=True):
        opening = f'{{"name": {json.dumps(function.name)}, "arguments": '
        schema = {"type": "object"} | (function.parameters or _NO_ARGUMENTS)
        rules += [f"{name}: {json.dumps(opening)} of_{name}", f"of_{name}: {json_rule(schema)}"]
    return rules


def _as_template_takes(call: ToolCall) -> dict[str, Any]:
    """Templates expect the arguments as an object, where the API has them as text."""
    arguments = call.function.arguments
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments or "{}")
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}
