"""Turns the conversations and tools of fine-tuning datasets into those of OpenAI's chat API."""

import json
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from draftline.errors import UsageError
from draftline.prompts.fields import PROMPT_FIELDS, field_name

_Message = dict[str, Any]

_CALL_ROLES = ("function_call", "tool_call")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation", "tool_response", "function"), "tool"),
}


def is_conversation(value: object) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(turn, dict) and _is_turn(turn) for turn in value)
    )


def _is_turn(turn: dict[str, Any]) -> bool:
    has_prompt = any(field_name(key) in PROMPT_FIELDS for key in turn)
    return ("role" in turn or turn.keys() >= {"from", "value"}) and not has_prompt


def parsed(value: Any) -> Any:
    """Datasets and tables keep lists and objects as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def as_text(value: Any) -> Any:
    """Joins the text parts in which Gemini and Bedrock write a system message."""
    parts = value.get("parts") if isinstance(value, dict) else value
    if isinstance(parts, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts
    ):
        return "\n".join(part["text"] for part in parts)
    return value


def messages_from(turns: list[Any]) -> list[_Message]:
    """Calls that have no id get one, and their results get the same, in order."""
    messages, unanswered, count = list[_Message](), deque[str](), 0
    for number, turn in enumerate(turns, 1):
        for message in _messages_in(turn, number):
            if functions := message.pop("calls", None):
                if message["content"] or not messages or messages[-1]["role"] != "assistant":
                    messages.append(message)
                    unanswered.clear()
                calls = list(_listed(messages[-1].get("tool_calls")))
                for function in functions:
                    unanswered.append(call_id := f"call_{(count := count + 1)}")
                    calls.append({"id": call_id, "type": "function", "function": function})
                messages[-1]["tool_calls"] = calls
                continue
            if message["role"] == "tool" and unanswered:
                message.setdefault("tool_call_id", unanswered.popleft())
            messages.append(message)
    return messages


def _messages_in(turn: Any, number: int) -> Iterator[_Message]:
    """A message's `calls` are the functions that it calls, each with a name and arguments."""
    match turn:
        case [str(question), str(answer)] | {"human": str(question), "assistant": str(answer)}:
            yield {"role": "user", "content": question}
            yield {"role": "assistant", "content": answer}
        case {"parts": list(parts)}:
            role = _ROLES.get(str(turn.get("role")), "user")
            yield from _from_gemini(role, parts, number)
        case {"from": role, "value": calls} | {"role": role, "content": calls} if (
            role in _CALL_ROLES
        ):
            yield {"role": "assistant", "content": "", "calls": _calls(calls, number)}
        case {"role": "assistant", "function_call": dict(call)}:
            yield {"role": "assistant", "content": turn.get("content") or "", "calls": [call]}
        case {"role": str(role)} if "value" not in turn:
            # A template may know roles that we do not.
            is_kept = role == "developer" or role.lower() not in _ROLES
            yield turn | {"role": role if is_kept else _ROLES[role.lower()]}
        case (
            {"from": str(role), "value": str(text)}
            | {"role": str(role), "value": str(text)}
            | {
                "from": str(role),
                "content": str(text),
            }
        ) if role.lower() in _ROLES:
            yield {"role": _ROLES[role.lower()], "content": text}
        case _:
            raise UsageError(
                f'turn {number} is not text from "system", "human", "gpt" or a tool; '
                "fix or remove it"
            )


def _calls(value: Any, number: int) -> list[Any]:
    calls = _listed(parsed(value))
    if not calls or not all(isinstance(call, dict) and "name" in call for call in calls):
        raise UsageError(f"turn {number} is not a call in JSON, with a name; fix or remove it")
    return calls


def _from_gemini(role: str, parts: list[Any], number: int) -> Iterator[_Message]:
    texts, calls = list[str](), list[Any]()
    for part in parts:
        match {field_name(key): part[key] for key in part} if isinstance(part, dict) else None:
            case {"text": str(text)}:
                texts.append(text)
            case {"function_call": {"name": name} as call}:
                calls.append({"name": name, "arguments": call.get("args")})
            case {"function_response": {"response": response}}:
                yield {"role": "tool", "content": json.dumps(response, ensure_ascii=False)}
            case _:
                raise UsageError(f"turn {number} has a part that is not text or a call; remove it")
    if texts or calls:
        yield {"role": role, "content": "\n".join(texts), "calls": calls}


def tools_from(value: Any) -> list[Any]:
    """What is not a tool is left for the request to refuse."""
    tools = []
    for tool in _listed(parsed(value)):
        match tool:
            case {"functionDeclarations": list(group)} | {"function_declarations": list(group)}:
                tools += [_as_tool(_with_json_types(function)) for function in group]
            case _:
                tools.append(_as_tool(tool))
    return tools


def _as_tool(function: Any) -> Any:
    if not isinstance(function, dict) or "name" not in function:
        return function
    parameters = function.get("parameters")
    if isinstance(parameters, dict) and parameters.get("type") != "object":  # xLAM's
        is_schema = "properties" in parameters or isinstance(parameters.get("type"), str)
        parameters = parameters if is_schema else {"properties": parameters}
        function = function | {"parameters": parameters | {"type": "object"}}
    return {"type": "function", "function": function}


def _with_json_types(schema: Any) -> Any:
    """Gemini writes types in capitals."""
    if not isinstance(schema, dict):
        return schema
    return {
        key: value.lower() if key == "type" and isinstance(value, str) else _with_json_types(value)
        for key, value in schema.items()
    }


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
