"""Rewrites a conversation's messages into the shapes that a chat template can show.

Each message carries its `origins`: the numbers of the client's messages that it was made from.
"""

import hashlib
import json
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, groupby
from typing import Any

from draftline.errors import UsageError
from draftline.text.abilities import Abilities
from draftline.text.chat import ChatTemplate, checked_messages
from draftline.text.control_tokens import Escaper
from draftline.text.conversation import Conversation
from draftline.text.formats.reader import Call
from draftline.text.formats.registry import ChatFormat
from draftline.text.formats.values import as_text, to_json
from draftline.text.tokenizer import ESCAPE

Messages = list[dict[str, Any]]

_EMPTY, _NO_RESULT, _INTERRUPTED, _GO_ON = "(empty)", "(no result)", "(interrupted)", "(continue)"


class Rewriter:
    def __init__(
        self,
        template: ChatTemplate,
        can: Abilities,
        format: ChatFormat,
        escapers: tuple[Escaper, Escaper],
        *,
        makes_regular: bool,
    ) -> None:
        """The `escapers` are for any text, and for an answer's."""
        self._template, self._can, self._format = template, can, format
        self._escape, self._escape_answer = (escaper.escape for escaper in escapers)
        self._makes_regular = makes_regular

    def messages(self, conversation: Conversation, variables: dict[str, Any]) -> Messages:
        """Adds any tools to the template's `variables`, or else to the messages."""
        given = checked_messages(conversation.messages)
        messages = [self._escaped(message) | {"origins": [at]} for at, message in enumerate(given)]
        if self._makes_regular:
            messages = _regular(messages, is_continued=variables.get("continue_final_message"))
        messages = self._with_roles_mended([*self._with_calls_mended(messages)])
        if conversation.callable:
            messages = self._with_tools(messages, conversation, variables)
        return messages

    def _escaped(self, message: dict[str, Any]) -> dict[str, Any]:
        """Leaves the calls to `_call`, since their arguments have to be parsed first."""
        escape_content = self._escape_answer if message["role"] == "assistant" else self._escape
        others = (key for key in message if key not in ("content", "tool_calls"))
        escaped = {key: self._escape(message[key]) for key in others}
        content, reasoning = escape_content(message["content"]), self._format.reasoning
        if content and message["role"] == "assistant" and reasoning.opener not in content:
            # Templates drop all before a closer. One in the midst of a line is only quoted.
            quoted = reasoning.closer[0] + ESCAPE + reasoning.closer[1:]
            content = re.sub(rf"(?<=[^\n]){re.escape(reasoning.closer)}(?!\n)", quoted, content)
        calls = {"tool_calls": message["tool_calls"]} if message.get("tool_calls") else {}
        return escaped | calls | {"content": content}

    def _with_calls_mended(self, messages: Messages) -> Iterator[dict[str, Any]]:
        """Where a message may have only one call, each call goes just before its own result."""
        waiting = defaultdict[str, deque[dict[str, Any]]](deque)  # by id
        for message in messages:
            if message["role"] == "tool":
                if own := waiting.get(self._id(message.get("tool_call_id"))):
                    yield own.popleft()
                yield self._result(message)
                continue
            yield from chain(*waiting.values())
            waiting.clear()
            is_split = len(message.get("tool_calls") or ()) > 1 and not self._can.several_calls
            for part in self._as_it_can_be_shown(message):
                if is_split and part.get("tool_calls"):
                    waiting[part["tool_calls"][0]["id"]].append(part)
                else:
                    yield part
        yield from chain(*waiting.values())

    def _as_it_can_be_shown(self, message: dict[str, Any]) -> Iterator[dict[str, Any]]:
        can, origins = self._can, message["origins"]
        calls = [self._call(call, origins[0]) for call in message.get("tool_calls") or ()]
        if not calls:
            yield message
            return
        said = {key: value for key, value in message.items() if key != "tool_calls"}
        if not (style := can.call_style):
            written = self._format.calls.write([Call(**call["function"]) for call in calls])
            yield said | {"content": self._with_reasoning(message) + written}
            return
        if (
            not said["content"]
            and said.get("reasoning_content")
            and self._template.mentions("thinking")
        ):
            said.setdefault("thinking", said["reasoning_content"])  # as gpt-oss names it
        bare = {"role": "assistant", "content": style.no_content, "origins": origins}
        if said["content"] and not can.content_beside_calls:
            yield said
            said = bare
        for call in calls if style.arguments_as_text else ():
            call["function"]["arguments"] = as_text(call["function"]["arguments"])
        first, *rest = [calls] if can.several_calls else [[call] for call in calls]
        yield said | {"content": said["content"] or style.no_content, "tool_calls": first}
        yield from (bare | {"tool_calls": group} for group in rest)

    def _with_reasoning(self, message: dict[str, Any]) -> str:
        """The text before calls that the template cannot show. A model that sees its calls with no
        reasoning stops closing its own."""
        content, thought = message["content"] or "", message.get("reasoning_content")
        if (
            not thought
            or not self._format.has_own_reasoning
            or self._template.mentions("reasoning_content")
        ):
            return content
        reasoning = self._format.reasoning
        return f"{reasoning.opener}\n{thought}\n{reasoning.closer}\n{content}"

    def _call(self, call: Any, origin: int) -> dict[str, Any]:
        """Templates expect the arguments as an object, where clients send them as text."""
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise UsageError(f"a tool call in message {origin} has no function with a name")
        arguments = function.get("arguments") or {}
        if isinstance(arguments, str):
            with suppress(ValueError, RecursionError):
                arguments = json.loads(arguments)
        if not isinstance(arguments, dict):  # a model once wrote them badly
            arguments = {"arguments": arguments}
        named = self._escape({"name": function["name"], "arguments": arguments})
        return {"id": self._id(self._escape(call.get("id"))), "type": "function", "function": named}

    def _id(self, given: object) -> str:
        """Mistral's templates want nine letters or digits."""
        call_id = str(given or "")
        if self._can.any_call_id or (len(call_id) == 9 and call_id.isalnum()):
            return call_id
        return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]

    def _result(self, message: dict[str, Any]) -> dict[str, Any]:
        if self._can.call_style:
            return message | {"tool_call_id": self._id(message.get("tool_call_id"))}
        if self._format.has_own_calls and self._can.results:
            return message
        return _as_the_users(message)

    def _with_roles_mended(self, messages: Messages) -> Messages:
        """A system message that has no place becomes part of the first, or else the user's."""
        can, mended = self._can, list[dict[str, Any]]()
        for message in messages:
            if message["role"] != "system" or (can.later_system if mended else can.system):
                mended.append(message)
            elif len(mended) == 1 and mended[0]["role"] == "system":
                mended[0] = _joined([mended[0], message])
            else:
                mended.append(message | {"role": "user"})
        runs = [[*run] for _, run in groupby(mended, _speaker)]
        return mended if len(runs) == len(mended) or can.repeated_roles else [*map(_joined, runs)]

    def _with_tools(
        self, messages: Messages, conversation: Conversation, variables: dict[str, Any]
    ) -> Messages:
        tools = self._escape([function.as_tool() for function in conversation.functions])
        first, can = messages[0], self._can
        if can.tools:
            for tool in tools if self._template.mentions("description") else ():
                tool["function"].setdefault("description", "")  # some fail without one
            variables["tools"] = tools
            return messages
        if can.tools_in_system:
            listed = {"tools": to_json([tool["function"] for tool in tools])}
            if first["role"] == "system":
                return [first | listed, *messages[1:]]
            return [{"role": "system", "content": "", "origins": [], **listed}, *messages]
        lines = "\n".join(to_json(tool["function"]) for tool in tools)
        example = self._format.calls.write([Call("NAME", {"PARAMETER": "VALUE"})])
        note = f"You can call these functions:\n{lines}\n\nTo call one, write:\n{example}"
        # Not every template takes a system message.
        return [first | {"content": f"{note}\n\n{first['content'] or ''}"}, *messages[1:]]


def _regular(messages: Messages, *, is_continued: object) -> Messages:
    """Returns the history in the shape that every template expects, which interrupts and compaction
    break: a user speaks first, no text is empty, and the results of calls come straight after them
    and are answered by the assistant."""
    regular: Messages = []
    unanswered: list[object] = []

    def add(role: str, content: str, **more: object) -> None:
        regular.append({"role": role, "content": content, "origins": [], **more})

    def close_calls() -> None:
        while unanswered:
            add("tool", _NO_RESULT, tool_call_id=unanswered.pop(0))

    for message in messages:
        role, calls = message["role"], message.get("tool_calls") or ()
        is_open = is_continued and message is messages[-1]
        if not (calls or is_open or message["content"].strip()):
            message = message | {"content": _EMPTY}
        if role == "tool" and message.get("tool_call_id") in unanswered:
            unanswered.remove(message.get("tool_call_id"))
            regular.append(message)
            continue
        close_calls()
        last = regular[-1]["role"] if regular else "system"
        if role in ("assistant", "tool") and last == "system":
            add("user", _GO_ON)
        if role == "tool" or (role == "system" and last != "system"):
            message = _as_the_users(message) if role == "tool" else message | {"role": "user"}
        if message["role"] == "user" and last == "tool":
            add("assistant", _INTERRUPTED)
        if regular and regular[-1]["role"] == message["role"]:
            message = _joined([regular.pop(), message]) | ({"tool_calls": calls} if calls else {})
        regular.append(message)
        unanswered += (call.get("id") if isinstance(call, dict) else None for call in calls)
    close_calls()
    if regular[-1]["role"] == "system":
        add("user", _GO_ON)
    return regular


def _as_the_users(result: dict[str, Any]) -> dict[str, Any]:
    content = f"<tool_response>\n{result['content']}\n</tool_response>"
    return result | {"role": "user", "content": content}


def _speaker(message: dict[str, Any]) -> object:
    """The same for neighbours that can be made one."""
    is_text = message["role"] in ("user", "assistant") and not message.get("tool_calls")
    return message["role"] if is_text else id(message)


def _joined(run: Messages) -> dict[str, Any]:
    if len(run) == 1:
        return run[0]
    content = "\n\n".join(message["content"] or "" for message in run)
    return run[0] | {
        "content": content,
        "origins": [at for message in run for at in message["origins"]],
    }
