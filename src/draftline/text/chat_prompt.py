"""Turns a conversation into a prompt that holds all of it, whatever the template would drop."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any, TypeVar

from draftline.errors import UsageError
from draftline.text.abilities import Abilities, WithoutCalls
from draftline.text.chat import ChatTemplate, Message, checked_messages, plain_conversation
from draftline.text.control_tokens import Escaper, control_tokens
from draftline.text.conversation import Conversation
from draftline.text.formats.registry import format_of
from draftline.text.formats.values import without_surrogates
from draftline.text.output_parser import State
from draftline.text.rewriting import Messages, Rewriter
from draftline.text.tokenizer import Tokenizer

_Result = TypeVar("_Result")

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
        self,
        template: ChatTemplate,
        tokenizer: Tokenizer,
        thinking: bool | None = None,
        opening: Sequence[Message] = (),
    ) -> None:
        """`thinking` is for conversations that set no effort. Each begins with the `opening`
        messages, but a system message of its own replaces theirs."""
        self._opening = opening
        self._template, self._can, self._thinking = template, Abilities(template), thinking
        added = tokenizer.added_tokens()
        self.format = format_of(template.mentions, {token.content for token in added})
        calls, reasoning, markers = self.format.calls, self.format.reasoning, self.format.markers
        control = control_tokens(added, lambda tag: tag in markers or template.mentions(tag))
        # Clients send an answer back as it was written, with its reasoning and calls in the text.
        written = {reasoning.opener, reasoning.closer, *calls.openers, calls.closer}
        escapers = (
            Escaper(control),
            Escaper(token for token in control if token.content not in written),
        )
        self._escape, as_text = escapers[0].escape, WithoutCalls(template)
        # A syntax that the parser lacks must not be shown, or the model would answer in it.
        can = self._can if self.format.has_own_calls else as_text
        self._rewriters = [
            Rewriter(template, abilities, self.format, escapers, makes_regular=makes_regular)
            for abilities, makes_regular in ((can, False), (can, True), (as_text, True))
        ]
        """Each changes more than the one before it. The first whose result is shown is used."""

    def build(self, conversation: Conversation) -> ChatPrompt:
        return self._by_the_first_that_works(partial(self._build, self._opened(conversation)))

    def up_to_last_text(self, conversation: Conversation) -> str:
        """Returns the prompt as far as the end of the last message's text, which may yet grow."""
        *earlier, last = self._opened(conversation).messages
        marked = replace(
            conversation, messages=[*earlier, {**last, "content": last["content"] + _CUT}]
        )

        def render(rewriter: Rewriter) -> str:
            variables = self._escape(self._variables(marked)[1])
            messages = rewriter.messages(marked, variables)
            for message in messages:
                del message["origins"]
            return self._up_to_cut(messages, variables)

        return self._by_the_first_that_works(render)

    def _opened(self, conversation: Conversation) -> Conversation:
        if not self._opening:
            return conversation
        own = checked_messages(conversation.messages)
        system = [*takewhile(lambda message: message["role"] in ("system", "developer"), own)]
        opening = (
            message for message in self._opening if not system or message["role"] != "system"
        )
        return replace(conversation, messages=[*system, *opening, *own[len(system) :]])

    def _by_the_first_that_works(self, work: Callable[[Rewriter], _Result]) -> _Result:
        faults: list[UsageError] = []
        for rewriter in self._rewriters:
            try:
                return work(rewriter)
            except UsageError as error:
                faults.append(error)
            except RecursionError:
                raise UsageError(
                    "the messages or tools are nested too deeply; flatten them"
                ) from None
        raise faults[0]

    def _build(self, conversation: Conversation, rewriter: Rewriter) -> ChatPrompt:
        thinks, variables = self._variables(conversation)
        variables = self._escape(variables)
        messages = rewriter.messages(conversation, variables)
        continues = variables.pop("continue_final_message", False)
        origins = [message.pop("origins") for message in messages]
        if continues:
            variables["add_generation_prompt"] = False
            text = self._continued(messages, variables)
        else:
            text = self._render(messages, variables)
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

    def _continued(self, messages: Messages, variables: dict[str, Any]) -> str:
        *earlier, final = messages
        if not isinstance(final["content"], str) or final.get("tool_calls"):
            raise UsageError("continue_final_message needs a last message of text alone; add one")
        return self._up_to_cut([*earlier, final | {"content": final["content"] + _CUT}], variables)

    def _up_to_cut(self, messages: Messages, variables: dict[str, Any]) -> str:
        text, found, _ = self._render(messages, variables).rpartition(_CUT)
        if not found:
            raise _dropped(len(messages) - 1, messages[-1]["role"])
        return text

    def _render(self, messages: Messages, variables: dict[str, Any]) -> str:
        """A client that cuts a text short may leave half of a surrogate pair."""
        return without_surrogates(self._template.render(messages, variables))

    def _check_all_shown(
        self, messages: Messages, origins: Sequence[Sequence[int]], variables: dict[str, Any]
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
                raise _dropped([*origins[at], at][0], messages[at]["role"])


def _dropped(index: int, role: str) -> UsageError:
    return UsageError(
        f"the chat template would leave out message {index}, whose role is {role!r:.40}; "
        "move or remove it, or use another template"
    )
