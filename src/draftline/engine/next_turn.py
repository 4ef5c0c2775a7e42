"""Asks the chat template how a conversation's next turn will spell what has been said.

A template may drop earlier reasoning, or write a call otherwise than the model did. The next
prompt then parts from the tokens that are cached, and all that follows must be prefilled again.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

from draftline.backends.cache.hashed_text import shared_length, whole_pages
from draftline.errors import UsageError
from draftline.text.chat import Message
from draftline.text.chat_prompt import PromptBuilder
from draftline.text.conversation import Conversation

USER_OPENING = {"role": "user", "content": ""}

_OPEN_TOKENS = 2  # at the end of a text, which what follows may yet merge with


class NextTurn:
    def __init__(self, prompts: PromptBuilder, encode: Callable[[str], Sequence[int]]) -> None:
        self._prompts, self._encode = prompts, encode

    def tokens(self, conversation: Conversation, added: Sequence[Message]) -> Sequence[int]:
        """Returns the tokens that a prompt begins with if it has these messages too, however the
        text of the last one goes on."""
        longer = replace(conversation, messages=[*conversation.messages, *added])
        return self._encode(self._prompts.up_to_last_text(longer))[:-_OPEN_TOKENS]

    def partings(self, conversation: Conversation, prompt: Sequence[int]) -> list[int]:
        """Returns how much of its `prompt` will begin another conversation with the same system
        messages, the user's next turn, and the turn that brings a call's result."""

        def shared(known: Conversation, added: Sequence[Message]) -> int:
            with suppress(UsageError):
                return shared_length(prompt, self.tokens(known, added))
            return 0

        system = system_messages(conversation.messages)
        answers: list[dict[str, Any]] = [{"role": "assistant", "content": "."}]
        for function in conversation.callable[:1]:
            call = {"id": "call", "function": {"name": function.name, "arguments": {}}}
            answers.append({"role": "assistant", "content": "", "tool_calls": [call]})
        return [
            whole_pages(shared(replace(conversation, messages=system), [USER_OPENING])),
            *(shared(conversation, [answer, _reply_to(answer)]) for answer in answers),
        ]


def system_messages(messages: Sequence[Message]) -> list[Message]:
    """Those that the conversation opens with."""
    return [*takewhile(lambda message: message["role"] in ("system", "developer"), messages)]


def continuations(conversation: Conversation, answer: Mapping[str, Any]) -> list[list[Message]]:
    """Returns the messages that the client may add next, likeliest first. Its earlier messages
    usually show whether it sends reasoning back."""
    messages, reply = conversation.messages, _reply_to(answer)
    bare = {key: value for key, value in answer.items() if key != "reasoning_content"}
    if bare == answer or any(message.get("reasoning_content") for message in messages):
        return [[answer, reply]]
    # Some clients send it back only until the user's next message.
    this_task = takewhile(lambda message: message["role"] != "user", reversed(messages))
    if any(message["role"] == "assistant" for message in this_task):
        return [[bare, reply]]
    return [[bare, reply], [answer, reply]]


def _reply_to(answer: Mapping[str, Any]) -> Message:
    if calls := answer.get("tool_calls"):
        return {"role": "tool", "content": "", "tool_call_id": calls[0]["id"]}
    return USER_OPENING
