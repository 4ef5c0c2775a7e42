"""Tool calls, as `<tool_call>{"name": ..., "arguments": ...}</tool_call>` in a model's text."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from draftline.sampling.grammar import json_rule
from draftline.server.api.adapter import MAX_STRUCTURE
from draftline.server.errors import ApiError, unsupported
from draftline.server.events import Conversation, Function
from draftline.text.chat import ChatTemplate, Message
from draftline.text.output_parser import CLOSE, OPEN

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class ToolUse:
    """What one request asks of a template that may or may not know about tools."""

    def __init__(self, conversation: Conversation, template: ChatTemplate) -> None:
        self._conversation, self._template = conversation, template
        functions = conversation.functions
        if name := conversation.required_function:
            functions = [function for function in functions if function.name == name][:1]
        self.functions = [] if conversation.tool_choice == "none" else functions
        """Those that may be called."""
        self.forced = conversation.tool_choice == "required"
        self._knows_tags = template.mentions(OPEN) and template.mentions("tools")
        if self.forced and not functions:
            raise ApiError(
                400, "tool_choice asks for a function that is not in tools; add it", "tool_choice"
            )
        if self.functions and not self.forced and not self._knows_tags:
            raise unsupported(
                "tool_choice",
                f"auto needs a chat template that uses {OPEN}, "
                "so set it to required, a function or none",
            )

    @property
    def one_call(self) -> bool:
        parallel = self._conversation.parallel_tool_calls and self._knows_tags
        return not parallel or bool(self._conversation.required_function)

    def template_input(self) -> tuple[list[Message], dict[str, Any]]:
        """The messages and the variables for the template. What it would drop goes in as text."""
        _check_arguments(self._conversation.messages)
        messages = list(map(self._message, self._conversation.messages))
        if not self.functions:
            return messages, {}
        tools = list(map(_tool, self._conversation.functions))
        if self._template.mentions("tools"):
            return messages, {"tools": tools}
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        note = f"Answer by calling one of these functions, with its arguments as JSON:\n{listed}"
        # Not every template takes a system message.
        first, *rest = messages
        return [{**first, "content": f"{note}\n\n{first['content']}"}, *rest], {}

    def grammar(self, schema: Mapping[str, Any] | None) -> str | None:
        """`schema` is for an answer that is no call. None leaves the model free."""
        strict = any(function.strict for function in self.functions)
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

    def _message(self, message: Message) -> Message:
        calls = list(map(_with_parsed_arguments, message.get("tool_calls", ())))
        if self._template.mentions("tool_calls"):
            return {**message, "tool_calls": calls} if calls else message
        plain = {key: value for key, value in message.items() if key != "tool_calls"}
        plain["content"] += "".join(
            f"{OPEN}\n{json.dumps(call['function'], ensure_ascii=False)}\n{CLOSE}" for call in calls
        )
        if plain["role"] == "tool":
            plain |= {
                "role": "user",
                "content": f"<tool_response>\n{plain['content']}\n</tool_response>",
            }
        return plain


def _check_arguments(messages: Sequence[Message]) -> None:
    """JSON inside a string has not been through the body's limits."""
    calls = (call for message in messages for call in message.get("tool_calls", ()))
    arguments = (call["function"]["arguments"] for call in calls)
    text = "".join(given for given in arguments if isinstance(given, str))
    if sum(map(text.count, "[{:")) > MAX_STRUCTURE:
        message = (
            f"the calls' arguments have over {MAX_STRUCTURE} objects, lists and keys; send less"
        )
        raise ApiError(400, message, "messages")


def _with_parsed_arguments(call: Mapping[str, Any]) -> dict[str, Any]:
    """Templates expect the arguments as an object, where clients send them as text."""
    arguments = call["function"]["arguments"]
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments or "{}")
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _tool(function: Function) -> dict[str, Any]:
    fields = {
        "name": function.name,
        "description": function.description,
        "parameters": function.parameters,
    }
    given = {key: value for key, value in fields.items() if value is not None}
    return {"type": "function", "function": given}


def _call_rules(functions: Sequence[Function]) -> list[str]:
    names = [f"function{index}" for index in range(len(functions))]
    rules = [f'call: "\\n" ({" | ".join(names)}) "}}\\n{CLOSE}"']
    for name, function in zip(names, functions, strict=True):
        opening = f'{{"name": {json.dumps(function.name)}, "arguments": '
        schema = {"type": "object", **(function.parameters or _NO_ARGUMENTS)}
        rules += [f"{name}: {json.dumps(opening)} of_{name}", f"of_{name}: {json_rule(schema)}"]
    return rules
