"""What a request in Anthropic's Messages API may hold, and the conversation that it makes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from draftline.server.api.adapter import Json, check_schemas, refuse_media, text_in, unshown
from draftline.server.api.anthropic_tools import function_for
from draftline.server.api.schema import Body, FunctionName, Items, Model, Stops
from draftline.server.errors import ApiError
from draftline.text.conversation import Conversation, Effort, Function
from draftline.text.formats.values import as_text


class TextBlock(Model):
    type: Literal["text"]
    text: str
    cache_control: Any = None


class ResultBlock(Model):
    type: str
    text: str = ""
    tool_name: str = ""
    source: Any = None
    content: Any = None
    cache_control: Any = None

    @property
    def is_unshown(self) -> bool:
        return self._own_text() is None

    def shown(self) -> str:
        text = self._own_text()
        return unshown(f"{self.type} {self.tool_name}".strip()) if text is None else text

    def _own_text(self) -> str | None:
        match self.source:
            case {"type": "text" | "content"}:
                return text_in(self.source)
        if self.type == "text" or self.text:
            return self.text
        return self._inner_text() or None

    def _inner_text(self) -> str:
        return text_in(self.content)


class Block(ResultBlock):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] | str = {}
    tool_use_id: str = ""
    content: str | Items[ResultBlock] | dict[str, Any] = ""
    is_error: bool = False
    signature: Any = None

    def _inner_text(self) -> str:
        return _text(self.content)


class AnthropicMessage(Model):
    role: Literal["system", "user", "assistant"]
    content: str | Items[Block]


class AnthropicTool(Model):
    """One with no schema is a tool that Anthropic defines."""

    name: FunctionName | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool = False
    type: str = "custom"
    cache_control: Any = None


class ToolChoice(Model):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Model):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: int | None = None


class OutputFormat(Model):
    type: Literal["json_schema"]
    json_schema: Annotated[dict[str, Any], Field(alias="schema")]


class OutputConfig(Model):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesRequest(Body):
    refused: ClassVar[Mapping[str, tuple[object, ...]]] = {"mcp_servers": ([],), "container": ()}

    messages: Annotated[Items[AnthropicMessage], Field(min_length=1, max_length=10_000)]
    system: str | Items[TextBlock] = ""
    stream: bool = False
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop_sequences: Stops = []
    tools: Annotated[Items[AnthropicTool], Field(max_length=256)] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    speculate: bool = True
    cache_salt: Annotated[str, Field(max_length=1000)] = ""
    # These cannot change an answer.
    metadata: Any = None
    service_tier: Any = None
    cache_control: Any = None

    def answer_schema(self) -> Json | None:
        given = self.output_config.format or self.output_format
        return given.json_schema if given else None

    def conversation(self) -> Conversation:
        choice, effort = self.tool_choice, self.output_config.effort
        if choice.type == "tool" and not choice.name:
            raise ApiError(400, "tool_choice names no tool; add its name", "tool_choice")
        if self.thinking:
            effort = "none" if self.thinking.type == "disabled" else effort or "medium"
        check_schemas([self.answer_schema(), *(tool.input_schema for tool in self.tools)])
        spoken = [message for message in self.messages if message.role != "system"]
        if spoken and (latest := spoken[-1]).role == "user" and not isinstance(latest.content, str):
            media = (block for block in latest.content if block.type in ("image", "document"))
            refuse_media((block.type for block in media if block.is_unshown), "messages")
        system = _without_billing_header(self.system)
        messages = [{"role": "system", "content": system}] if system else []
        messages += (part for message in self.messages for part in _messages(message))
        is_prefilled = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        return Conversation(
            messages=messages,
            functions=[*filter(None, map(_function, self.tools))],
            tool_choice=choice.type if choice.type in ("auto", "none") else "required",
            required_function=choice.name if choice.type == "tool" else None,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            reasoning_effort=effort,
            template_variables={"continue_final_message": True} if is_prefilled else {},
        )

    def _unused(self) -> Iterator[str]:
        return (f"tools.{tool.type:.100}" for tool in self.tools if not _function(tool))


def _function(tool: AnthropicTool) -> Function | None:
    if tool.input_schema is None:
        return function_for(tool.type, tool.name)
    return (
        Function(tool.name, tool.description, tool.input_schema, tool.strict) if tool.name else None
    )


def _text(content: str | Sequence[TextBlock | ResultBlock] | Json) -> str:
    if isinstance(content, str | dict):
        return as_text(content)
    return "\n".join(
        block.shown() if isinstance(block, ResultBlock) else block.text for block in content
    )


def _without_billing_header(system: str | list[TextBlock]) -> str:
    """Claude Code begins with a line for Anthropic's accounts. It holds a new nonce each time, so
    no request could reuse a prefix."""
    text = _text(system)
    return text.partition("\n")[2] if text.startswith("x-anthropic-billing-header:") else text


def _messages(message: AnthropicMessage) -> Iterator[Json]:
    """Each tool's result is a message of its own, before the user's text."""
    blocks = message.content
    if isinstance(blocks, str):
        blocks = [Block(type="text", text=blocks)]
    results = [block for block in blocks if block.type == "tool_result"]
    for block in results:
        content = ("Error: " if block.is_error else "") + _text(block.content)
        yield {"role": "tool", "content": content, "tool_call_id": block.tool_use_id}
    calls = [
        {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
        for block in blocks
        if block.type == "tool_use"
    ]
    more = {"reasoning_content": "".join(block.thinking for block in blocks), "tool_calls": calls}
    others = ("thinking", "redacted_thinking", "tool_use", "tool_result")
    text = _text([block for block in blocks if block.type not in others])
    if text or calls or not results:
        yield {"role": message.role, "content": text} | {
            key: value for key, value in more.items() if value
        }
