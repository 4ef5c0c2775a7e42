"""Turns a conversation into a prompt that holds all of it, whatever the template would drop."""

import hashlib
import json
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, groupby
from typing import Any

from draftline.errors import UsageError
from draftline.text.abilities import Abilities
from draftline.text.chat import ChatTemplate, Message, checked_messages, plain_conversation
from draftline.text.control_tokens import Escaper, control_tokens
from draftline.text.conversation import Conversation
from draftline.text.formats.registry import format_of
from draftline.text.formats.syntax import Call, as_text, to_json
from draftline.text.output_parser import State
from draftline.text.tokenizer import Tokenizer

_Messages = list[dict[str, Any]]

_CUT = "\ue000continued\ue000"
_MARK = re.compile(r"\[\[mark (\d+)\]\]")


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    state: State
    """Of the answer's parser, at its start."""
    may_reason: bool
    messages: Sequence[Message]
    """For drafters, as in `SessionContext`."""


class PromptBuilder:
    def __init__(
        self, template: ChatTemplate, tokenizer: Tokenizer, thinking: bool | None = None
    ) -> None:
        """`thinking` is for conversations that set no effort."""
        self._template, self._can, self._thinking = template, Abilities(template), thinking
        added = tokenizer.added_tokens()
        self.format = format_of(template.mentions, {token.content for token in added})
        calls, reasoning, markers = self.format.calls, self.format.reasoning, self.format.markers
        control = control_tokens(added, lambda tag: tag in markers or template.mentions(tag))
        # Clients send an answer back as it was written, with its reasoning and calls in the text.
        written = {reasoning.opener, reasoning.closer, *calls.openers, calls.closer}
        self._escape = Escaper(control).escape
        self._escape_answer = Escaper(
            token for token in control if token.content not in written
        ).escape

    def build(self, conversation: Conversation) -> ChatPrompt:
        try:
            return self._build(conversation)
        except RecursionError:
            raise UsageError("the messages or tools are nested too deeply; flatten them") from None

    def up_to_last_text(self, conversation: Conversation) -> str:
        """Returns the prompt as far as the end of the last message's text, which may yet grow."""
        *earlier, last = conversation.messages
        marked = [*earlier, {**last, "content": last["content"] + _CUT}]
        _, messages, variables = self._for_template(replace(conversation, messages=marked))
        for message in messages:
            del message["origins"]
        text, found, _ = self._template.render(messages, variables).rpartition(_CUT)
        if not found:
            raise _dropped(len(earlier), last["role"])
        return text

    def _for_template(
        self, conversation: Conversation
    ) -> tuple[bool | None, _Messages, dict[str, Any]]:
        """Whether to think, the messages with their `origins`, and the template's variables."""
        thinks, variables = self._variables(conversation)
        variables = self._escape(variables)
        given = checked_messages(conversation.messages)
        numbered = [self._escaped(message) | {"origins": [at]} for at, message in enumerate(given)]
        messages = self._with_roles_mended([*self._with_calls_mended(numbered)])
        if conversation.callable:
            messages = self._with_tools(messages, conversation, variables)
        return thinks, messages, variables

    def _build(self, conversation: Conversation) -> ChatPrompt:
        thinks, messages, variables = self._for_template(conversation)
        continues = variables.pop("continue_final_message", False)
        origins = [message.pop("origins") for message in messages]
        if continues:
            variables["add_generation_prompt"] = False
            text = self._continued(messages, variables)
        else:
            text = self._template.render(messages, variables)
        self._check_all_shown(messages, origins, variables)

        reasoning, end = self.format.reasoning, text.rstrip()
        plain = plain_conversation(messages, variables)
        if continues:
            final = messages[-1]["content"]
            is_open = final.rfind(reasoning.opener) > final.rfind(reasoning.closer)
            return ChatPrompt(text, "reasoning" if is_open else "content", False, plain)
        if end.endswith(reasoning.opener) and thinks is False:  # the template has no switch
            return ChatPrompt(f"{text}\n{reasoning.closer}\n\n", "content", False, plain)
        if end.endswith(reasoning.opener):
            return ChatPrompt(text, "reasoning", True, plain)
        is_over = end.endswith(reasoning.closer) and not reasoning.before_content
        may_reason = self.format.has_own_reasoning and thinks is not False and not is_over
        return ChatPrompt(text, "opening", may_reason, plain)

    def _escaped(self, message: dict[str, Any]) -> dict[str, Any]:
        """Leaves the calls to `_call`, since their arguments have to be parsed first."""
        escape_content = self._escape_answer if message["role"] == "assistant" else self._escape
        others = message.keys() - {"content", "tool_calls"}
        escaped = {key: self._escape(message[key]) for key in others}
        return message | escaped | {"content": escape_content(message["content"])}

    def _variables(self, conversation: Conversation) -> tuple[bool | None, dict[str, Any]]:
        """Whether to think, and the template's variables. Those that are given outright win."""
        effort, given = conversation.reasoning_effort, conversation.template_variables
        if effort is None and self._thinking is not None:
            effort = "medium" if self._thinking else "none"
        if effort is None or {"enable_thinking", "thinking"} & given.keys():
            return None, dict(given)
        thinks = effort != "none"
        variables: dict[str, Any] = {"enable_thinking": thinks, "thinking": thinks}
        if nearest := self._can.efforts.get(effort):
            variables["reasoning_effort"] = nearest
        return thinks, variables | dict(given)

    def _with_calls_mended(self, messages: _Messages) -> Iterator[dict[str, Any]]:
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
            written = self.format.calls.write([Call(**call["function"]) for call in calls])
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
            or not self.format.has_own_reasoning
            or self._template.mentions("reasoning_content")
        ):
            return content
        return (
            f"{self.format.reasoning.opener}\n{thought}\n{self.format.reasoning.closer}\n{content}"
        )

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
        if self.format.has_own_calls and self._can.results:
            return message
        content = f"<tool_response>\n{message['content']}\n</tool_response>"
        return message | {"role": "user", "content": content}

    def _with_roles_mended(self, messages: _Messages) -> _Messages:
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
        self, messages: _Messages, conversation: Conversation, variables: dict[str, Any]
    ) -> _Messages:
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
        example = self.format.calls.write([Call("NAME", {"PARAMETER": "VALUE"})])
        note = f"You can call these functions:\n{lines}\n\nTo call one, write:\n{example}"
        # Not every template takes a system message.
        return [first | {"content": f"{note}\n\n{first['content'] or ''}"}, *messages[1:]]

    def _continued(self, messages: _Messages, variables: dict[str, Any]) -> str:
        *earlier, final = messages
        if not isinstance(final["content"], str) or final.get("tool_calls"):
            raise UsageError("continue_final_message needs a last message of text alone; add one")
        marked = [*earlier, final | {"content": final["content"] + _CUT}]
        text, found, _ = self._template.render(marked, variables).rpartition(_CUT)
        if not found:
            raise _dropped(len(messages) - 1, final["role"])
        return text

    def _check_all_shown(
        self, messages: _Messages, origins: Sequence[Sequence[int]], variables: dict[str, Any]
    ) -> None:
        """Renders the same conversation with a mark in place of each text, and looks for them."""
        owners: list[int] = []

        def mark(at: int) -> str:
            owners.append(at)
            return f"[[mark {len(owners) - 1}]]"

        def marked_call(call: dict[str, Any], at: int) -> dict[str, Any]:
            arguments: Any = {"a": mark(at)}
            if isinstance(call["function"]["arguments"], str):
                arguments = json.dumps(arguments)
            return call | {"function": call["function"] | {"arguments": arguments}}

        trial = [dict(message) for message in messages]
        for at, message in enumerate(trial):
            if message["content"]:
                message["content"] = mark(at)
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [marked_call(call, at) for call in calls]
        shown = set(_MARK.findall(self._template.render(trial, variables)))
        for number, at in enumerate(owners):
            if str(number) not in shown:
                raise _dropped(origins[at][0], messages[at]["role"])


def _speaker(message: dict[str, Any]) -> object:
    """The same for neighbours that can be made one."""
    is_text = message["role"] in ("user", "assistant") and not message.get("tool_calls")
    return message["role"] if is_text else id(message)


def _joined(run: _Messages) -> dict[str, Any]:
    if len(run) == 1:
        return run[0]
    content = "\n\n".join(message["content"] for message in run)
    return run[0] | {
        "content": content,
        "origins": [at for message in run for at in message["origins"]],
    }


def _dropped(index: int, role: str) -> UsageError:
    return UsageError(
        f"the chat template would leave out message {index}, whose role is {role!r:.40}; "
        "move or remove it, or use another template"
    )
