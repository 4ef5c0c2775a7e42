"""Finds the prompt among a row's fields, wherever its dataset keeps it."""

from collections.abc import Mapping
from typing import Any

from draftline.errors import UsageError
from draftline.prompts.conversations import (
    as_text,
    is_conversation,
    messages_from,
    parsed,
    tools_from,
)
from draftline.prompts.fields import CHAT_FIELDS, PROMPT_FIELDS, TASK_FIELDS, field_name
from draftline.prompts.tables import Cells
from draftline.text.chat import Message

_JSON_CELLS = (
    *(*CHAT_FIELDS, "history", "stop", "logit_bias"),
    *("response_format", "chat_template_kwargs", "tool_choice"),
)


def is_api_request(record: Mapping[str, Any]) -> bool:
    return "custom_id" in record and isinstance(record.get("body"), dict)


def as_messages(content: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": content}] if isinstance(content, str) else content


def named_fields(record: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields by `field_name`, without those that are null or, as pandas has it, NaN."""
    pairs, fields = list(record.items()), dict[str, Any]()
    if is_api_request(record):
        pairs = [pair for pair in pairs if pair[0] not in ("method", "url", "body")]
        pairs += record["body"].items()
    elif isinstance(record.get("input"), dict) and "messages" in record["input"]:  # OpenAI's DPO
        pairs = [pair for pair in pairs if pair[0] != "input"] + list(record["input"].items())
    for key, value in pairs:
        name = field_name(key)
        if isinstance(record, Cells) and name in _JSON_CELLS:
            value = parsed(value) or value
        if value is not None and value == value and fields.setdefault(name, value) != value:
            raise UsageError(f"{name:.60} is given twice, once as {key:.60}; keep one")
    if tools := tools_from(fields.pop("tools", None)):
        fields["tools"] = tools
    variables = fields.get("chat_template_kwargs", {})
    if isinstance(variables, dict) and fields.pop("continue_final_message", False):
        fields["chat_template_kwargs"] = variables | {"continue_final_message": True}
    return fields


def take_prompt(fields: dict[str, Any]) -> tuple[str | list[Message], bool]:
    """Removes the fields that it uses. Returns the prompt, and whether it left out a final
    assistant message, which a training set has as its reference answer."""
    content = _take_content(fields)
    if isinstance(fields.get("history"), list) and (history := fields.pop("history")):
        content = [*messages_from(history), *as_messages(content)]
    content = _with_system(content, as_text(fields.pop("system", "")))
    variables = fields.get("chat_template_kwargs")
    continues = isinstance(variables, dict) and variables.get("continue_final_message")
    if isinstance(content, str) or continues:
        return content, False
    has_answer = content[-1]["role"] == "assistant"
    while content and content[-1]["role"] == "assistant":
        content.pop()
    if not content:
        raise UsageError("there is no prompt before the assistant's message; add one")
    return content, has_answer


def _take_content(fields: dict[str, Any]) -> str | list[Message]:
    # A preference pair with no prompt of its own has the conversation in each answer.
    name = next((name for name in (*PROMPT_FIELDS, "chosen") if fields.get(name)), "")
    content = fields.pop(name, None)
    if name == "turns" and isinstance(content, list) and not is_conversation(content):
        content, *later = content
        fields |= {"turns": later} if later else {}
    if name in TASK_FIELDS and isinstance(content, str):
        # Alpaca's input follows its instruction, and so does Dolly's context.
        parts = (key for key in ("input", "context") if isinstance(fields.get(key), str))
        content = "\n\n".join([content, *filter(str.strip, map(fields.pop, parts))])
    is_text = name not in ("conversations", "conversation", "chosen")
    if isinstance(content, str) and content.strip() and is_text:
        return content
    if isinstance(content, list) and (messages := messages_from(content)):
        return list(messages)
    raise UsageError(
        'there is no prompt; give "prompt" (text), "messages", "turns" or "conversations"'
    )


def _with_system(content: str | list[Message], system: object) -> str | list[Message]:
    if not isinstance(system, str):
        raise UsageError(f"system must be text, not {system!r:.60}")
    messages, opening = as_messages(content), {"role": "system", "content": system}
    if not system.strip() or messages[0] == opening:
        return content
    if messages[0].get("role") == "system":
        raise UsageError("system differs from the conversation's own system message; keep one")
    return [opening, *messages]
