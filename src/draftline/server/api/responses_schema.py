"""What a request in OpenAI's Responses API may hold, and the conversation that it makes."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice, takewhile
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from draftline.errors import UsageError
from draftline.server.api.adapter import (
    Json,
    check_arguments,
    check_schemas,
    refuse_media,
    text_in,
    unshown,
)
from draftline.server.api.schema import Body, ContentPart, FunctionName, Items, Model, media_in
from draftline.server.errors import ApiError, unsupported
from draftline.text.conversation import Conversation, Effort, Function
from draftline.text.formats.lark_pattern import pattern_of
from draftline.text.formats.values import as_text

_CLIENT_TOOLS = ("shell", "local_shell", "apply_patch", "computer", "computer_use_preview")
"""The client runs these, and takes their calls only as items of their own types."""


class Item(Model):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | Items[ContentPart] = ""
    summary: Items[ContentPart] = []
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: str | dict[str, Any] = "{}"
    action: Any = None
    operation: Any = None
    tools: Any = None
    input: str = ""
    output: Annotated[str | Items[ContentPart] | Any, Field(union_mode="left_to_right")] = ""
    id: Any = None
    status: Any = None


class ResponsesTool(Model):
    """A tool that OpenAI would run, such as web search, is skipped."""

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
    thinking_token_budget: int | None = None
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
        for tool in self.tools:
            if tool.type in _CLIENT_TOOLS:
                raise unsupported(f"tools.{tool.type}", "define it as a function instead")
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
        schema = {"json_schema": {"schema": given.json_schema, "strict": given.strict}}
        return {"type": given.type} | (schema if given.type == "json_schema" else {})

    def conversation(self) -> Conversation:
        choice = self.tool_choice
        functions = [_function(name, tool) for name, (_, tool) in self.callables.items()]
        check_schemas([self.text.format.json_schema, *(entry.parameters for entry in functions)])
        items = [Item(content=self.input)] if isinstance(self.input, str) else self.input
        check_arguments(item.arguments for item in items)
        latest = takewhile(
            lambda item: item.type == "message" and item.role != "assistant", items[::-1]
        )
        for item in islice((item for item in latest if item.role == "user"), 1):
            refuse_media(media_in(item.content), "input")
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
    description, text = tool.description or "", {"type": "string"}
    if grammar := tool.format.get("definition"):
        description += f"\n\nIts input must follow this grammar:\n{grammar}"
        is_regex = tool.format.get("syntax") == "regex"
        try:
            text["pattern"] = f"^({grammar})$" if is_regex else pattern_of(str(grammar))
        except UsageError as cause:
            message = f"the grammar of the tool {name} cannot be enforced, for {cause}; simplify it"
            raise ApiError(400, message, "tools") from None
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return Function(name, description, schema | {"additionalProperties": False}, bool(grammar))


def _text(content: object) -> str:
    if isinstance(content, list) and all(isinstance(part, ContentPart) for part in content):
        return "\n".join(part.shown() for part in content)
    return text_in(content)


def _messages(items: list[Item]) -> list[Json]:
    """An answer's reasoning, text and calls are items of their own, and become one message."""
    messages: list[Json] = []
    for item in items:
        if item.type.endswith("_output"):
            content = ("Error: " if item.status == "failed" else "") + _text(item.output)
            content += as_text(item.tools or "")
            messages.append({"role": "tool", "content": content, "tool_call_id": item.call_id})
            continue
        # A call that has no id was run by OpenAI's servers, and has no result in the history.
        is_call = item.type.endswith("_call") and bool(item.call_id or item.type == "function_call")
        text = _text(item.content) or _text(item.output)
        if not text and item.type not in ("message", "reasoning"):
            text = unshown(item.type)
        if (
            item.type != "reasoning"
            and not item.type.endswith("_call")
            and item.role != "assistant"
        ):
            messages.append({"role": "user" if item.role == "user" else "system", "content": text})
            continue
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or (last["content"] and not is_call):
            messages.append(last := {"role": "assistant", "content": ""})
        if is_call:
            last.setdefault("tool_calls", []).append(_call(item))
        elif item.type == "reasoning":
            thoughts = last.get("reasoning_content"), text or _text(item.summary)
            last["reasoning_content"] = "\n".join(filter(None, thoughts))
        else:
            last["content"] = text
    return messages


def _call(item: Item) -> Json:
    """A call to a tool that OpenAI defines becomes one to a function of that name."""
    given = {"input": item.input} if item.type == "custom_tool_call" else item.arguments
    name = _flat(item.namespace, item.name or item.type.removesuffix("_call"))
    function = {"name": name, "arguments": item.action or item.operation or given}
    return {"id": item.call_id, "function": function}
