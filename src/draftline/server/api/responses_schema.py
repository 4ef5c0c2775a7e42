"""What a request in OpenAI's Responses API may hold, and the conversation that it makes."""

import json
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from draftline.server.api.adapter import Json, check_arguments, check_schemas
from draftline.server.api.schema import Body, FunctionName, Items, Model
from draftline.server.errors import ApiError
from draftline.text.conversation import Conversation, Effort, Function

_FREE_FORM = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class InputPart(Model):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal"]
    text: str = ""
    refusal: str = ""
    annotations: Any = None
    logprobs: Any = None


class Item(Model):
    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
    ] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | Items[InputPart] = ""
    summary: Items[InputPart] = []
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: str = "{}"
    input: str = ""
    output: str | Items[InputPart] = ""
    id: Any = None
    status: Any = None


class ResponsesTool(Model):
    """Any type but these three is a tool that OpenAI hosts, and is skipped."""

    type: str
    name: FunctionName | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: dict[str, Any] = {}
    tools: Annotated[Items["ResponsesTool"], Field(max_length=256)] = []


class NamedTool(Model):
    type: Literal["function", "custom"]
    name: str


class Reasoning(Model):
    effort: Effort | None = None
    summary: Any = None


class TextFormat(Model):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Annotated[dict[str, Any] | None, Field(alias="schema")] = None
    name: Any = None
    strict: Any = None


class Text(Model):
    format: TextFormat = TextFormat()


class ResponsesRequest(Body):
    refused: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), ()),
        **dict.fromkeys(("background", "top_logprobs"), (0,)),
        "truncation": ("disabled",),
    }

    input: str | Annotated[Items[Item], Field(min_length=1, max_length=10_000)]
    instructions: str | None = None
    stream: bool = False
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    tools: Annotated[Items[ResponsesTool], Field(max_length=256)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    speculate: bool = True
    cache_salt: Annotated[str, Field(max_length=1000)] = ""
    # These cannot change an answer.
    include: Any = None
    store: Any = None
    metadata: Any = None
    user: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None
    prompt_cache_options: Any = None

    @cached_property
    def callables(self) -> dict[str, tuple[str, ResponsesTool]]:
        """Each tool and its namespace, by the one name that the model knows it by."""
        members = [
            (tool.name or "", member) if tool.type == "namespace" else ("", member)
            for tool in self.tools
            for member in (tool.tools if tool.type == "namespace" else [tool])
            if member.type in ("function", "custom")
        ]
        if len(members) > 256 or not all(tool.name for _, tool in members):
            raise ApiError(400, "tools may have 256 functions, each with a name; mend it", "tools")
        return {_flat(namespace, tool.name or ""): (namespace, tool) for namespace, tool in members}

    def response_format(self) -> Json:
        given = self.text.format
        schema = (
            {"json_schema": {"schema": given.json_schema}} if given.type == "json_schema" else {}
        )
        return {"type": given.type} | schema

    def conversation(self) -> Conversation:
        choice = self.tool_choice
        functions = [_function(name, tool) for name, (_, tool) in self.callables.items()]
        check_schemas([self.text.format.json_schema, *(entry.parameters for entry in functions)])
        items = [Item(content=self.input)] if isinstance(self.input, str) else self.input
        check_arguments(item.arguments for item in items)
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return Conversation(
            messages=[*messages, *_messages(items)],
            functions=functions,
            tool_choice="required" if isinstance(choice, NamedTool) else choice,
            required_function=choice.name if isinstance(choice, NamedTool) else None,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
        )

    def _unused(self) -> Iterator[str]:
        known = ("function", "custom", "namespace")
        return (f"tools.{tool.type:.100}" for tool in self.tools if tool.type not in known)


def _flat(namespace: str, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _function(name: str, tool: ResponsesTool) -> Function:
    if tool.type == "function":
        return Function(name, tool.description, tool.parameters, tool.strict)
    grammar = tool.format.get("definition")
    hint = f"\n\nIts input must follow this grammar:\n{grammar}" if grammar else ""
    return Function(name, (tool.description or "") + hint, _FREE_FORM)


def _text(content: str | list[InputPart]) -> str:
    return (
        content
        if isinstance(content, str)
        else "\n".join(part.text + part.refusal for part in content)
    )


def _messages(items: list[Item]) -> list[Json]:
    """An answer's reasoning, text and calls are items of their own, and become one message."""
    messages: list[Json] = []
    for item in items:
        if item.type.endswith("_output"):
            messages.append(
                {"role": "tool", "content": _text(item.output), "tool_call_id": item.call_id}
            )
            continue
        if item.type == "message" and item.role != "assistant":
            role = "user" if item.role == "user" else "system"
            messages.append({"role": role, "content": _text(item.content)})
            continue
        last = messages[-1] if messages else {}
        is_call = item.type.endswith("_call")
        if last.get("role") != "assistant" or (last["content"] and not is_call):
            messages.append(last := {"role": "assistant", "content": ""})
        if is_call:
            given = (
                item.arguments
                if item.type == "function_call"
                else json.dumps({"input": item.input})
            )
            function = {"name": _flat(item.namespace, item.name), "arguments": given}
            last.setdefault("tool_calls", []).append({"id": item.call_id, "function": function})
        elif item.type == "reasoning":
            last["reasoning_content"] = _text(item.content) or _text(item.summary)
        else:
            last["content"] = _text(item.content)
    return messages
