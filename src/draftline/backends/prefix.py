"""Keeps the last request's cache, so that the next one reads only what differs."""

from collections import deque
from collections.abc import Sequence
from itertools import compress, count
from operator import ne
from typing import Generic, TypeVar

State = TypeVar("State")


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens both begin with."""
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))


class PrefixCache(Generic[State]):
    """Needs no lock, so a stream that the garbage collector closes can hand its state back."""

    def __init__(self) -> None:
        self._last: deque[tuple[Sequence[int], State]] = deque(maxlen=1)

    def put(self, tokens: Sequence[int], state: State) -> None:
        self._last.append((tokens, state))

    def take(self, prompt: Sequence[int]) -> tuple[State | None, int]:
        """Hands over the state, and how many of its tokens begin `prompt`. The prompt's last token
        is never among them, since reading it is what gives the first logits."""
        try:
            tokens, state = self._last.pop()
        except IndexError:
            return None, 0
        return state, shared_length(tokens, prompt[:-1])

    def clear(self) -> None:
        self._last.clear()
