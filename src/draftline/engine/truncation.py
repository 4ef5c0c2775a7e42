"""Leaves out the oldest turns of a conversation that has outgrown the context."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from draftline.engine.input_processor import InputProcessor
from draftline.errors import ContextError
from draftline.text.chat import Message
from draftline.text.conversation import Conversation


def starting_at(cut: int, messages: Sequence[Message]) -> list[Message]:
    """System messages stay, wherever they are."""
    system = (old for old in messages[:cut] if old["role"] in ("system", "developer"))
    return [*system, *messages[cut:]]


def cut_for(conversation: Conversation, inputs: InputProcessor, max_tokens: int) -> int:
    """Returns where to start so that the answer has room, up to a quarter of the context. The
    user's last turn stays. If even that does not fit, nothing is left out."""
    messages, context = conversation.messages, inputs.context_length

    def length(cut: int) -> float:
        kept = replace(conversation, messages=starting_at(cut, messages))
        try:
            return len(inputs.encode(inputs.prompts.build(kept).text, special=False))
        except ContextError:
            return math.inf

    def first_turn_within(tokens: float) -> int:
        return bisect_left(turns[:-1], True, key=lambda cut: length(cut) <= tokens)

    turns = [at for at, message in enumerate(messages) if message["role"] == "user"]
    limit = context - min(max(max_tokens, 1), context // 4)
    if len(turns) < 2 or length(0) <= limit or (least := length(turns[-1])) >= context:
        return 0
    # Each new cut has the rest prefilled again, and a server remembers no earlier cut. So of those
    # that keep half of what would fit, take the turn whose number has the largest power of two in
    # it. That turn is chosen again while the conversation grows.
    earliest = first_turn_within(limit)
    latest = max(earliest, first_turn_within((least + limit) / 2))
    return turns[max(range(earliest, latest + 1), key=lambda turn: turn & -turn)]
