"""Keeps the caches of finished requests, so that later ones prefill only what differs.

`Prefix.reusable` is the rule for who may reuse what. `cached_tokens` and timing both show how much
was reused, so a match that grew token by token would let one client guess another's text.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne
from typing import Generic, NamedTuple, Protocol, TypeVar

from draftline.backends.model import Cache

State = TypeVar("State")

PAGE_TOKENS = 64
"""Unrelated requests share only whole pages of this many tokens, on any back end."""

_MAX_ENTRIES = 32
_MAX_TURNS = 32  # in an entry; going back to an earlier turn costs less than a page
_uses = count()


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens both begin with."""
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))


@dataclass(frozen=True)
class History:
    """Digests of a request's messages, which show what earlier requests it repeats."""

    whole: bytes = b""
    beginnings: frozenset[bytes] = frozenset()
    """A digest of the first message, one of the first two, and so on."""

    @classmethod
    def of(cls, preamble: object, messages: Iterable[object]) -> "History":
        """`preamble` is the other text in the prompt, such as the tools."""
        running, digests = hashlib.sha256(repr(preamble).encode()), []
        for message in messages:
            running.update(repr(message).encode())
            digests.append(running.digest())
        return cls(running.digest(), frozenset(digests))


NO_HISTORY = History()


class Turn(NamedTuple):
    """One of the requests whose tokens are in a prefix."""

    digest: bytes
    prompt_length: int
    end: int


@dataclass(eq=False)
class Prefix(Generic[State]):
    salt: str
    tokens: Sequence[int]
    state: State
    turns: list[Turn]
    last_use: int = field(default_factory=_uses.__next__)

    @classmethod
    def of(
        cls, salt: str, history: History, prompt_length: int, tokens: Sequence[int], state: State
    ) -> "Prefix[State]":
        return cls(salt, tokens, state, [Turn(history.whole, prompt_length, len(tokens))])

    def reusable(self, salt: str, history: History, text: Sequence[int]) -> int:
        """How many tokens of `text` a request may take from here. That is whole pages, except up to
        the end of an earlier request whose messages, or whose prompt, it repeats in full."""
        shared = shared_length(self.tokens, text) if salt == self.salt else 0
        repeated = (
            min(shared, turn.end)
            for turn in self.turns
            if turn.digest in history.beginnings or turn.prompt_length <= shared
        )
        return max([shared - shared % PAGE_TOKENS, *repeated])

    def absorb(self, other: "Prefix[State]") -> bool:
        """Takes over the turns of `other`, if this prefix begins with all of its tokens."""
        if other.salt != self.salt or shared_length(self.tokens, other.tokens) < len(other.tokens):
            return False
        self.turns = sorted({*self.turns, *other.turns}, key=lambda turn: turn.end)[-_MAX_TURNS:]
        return True


class PrefixStore(Protocol):
    """Prefixes that outlast the process."""

    def restore(self, salt: str, text: Sequence[int], cache: Cache) -> tuple[Cache, int]:
        """A longer beginning of `text` than `cache` holds, or else `cache`; and how much of `text`
        was stored, which for recurrent layers may be more."""

    def save(self, salt: str, text: Sequence[int], cache: Cache) -> None:
        """Stores what `cache` holds of `text`, without waiting for the disk."""


class PrefixCache(Generic[State]):
    def __init__(self) -> None:
        self.entries: list[Prefix[State]] = []
        """The one that was used longest ago comes first."""

    def put(self, new: Prefix[State]) -> None:
        # A right guess at another client's text must take up an entry, just as a wrong one does.
        serving = (
            old
            for old in self.entries
            if old.reusable(new.salt, NO_HISTORY, new.tokens) == len(new.tokens)
        )
        if new.tokens and not any(old.absorb(new) for old in serving):
            self.entries = [*(old for old in self.entries if not new.absorb(old)), new]
            del self.entries[:-_MAX_ENTRIES]

    def find(
        self,
        salt: str,
        history: History,
        text: Sequence[int],
        others: Iterable[Prefix[State]] = (),
        restorable: Callable[[State, int], int] = lambda state, length: length,
    ) -> tuple[State | None, int]:
        """The state to fork, here or among `others`, and how many of its tokens begin `text`. The
        last token is never among them, since computing it is what gives the first logits."""
        best, longest = None, (0, 0)
        for entry in (*reversed(self.entries), *others):
            shared = min(entry.reusable(salt, history, text), len(text) - 1)
            if (lengths := (restorable(entry.state, shared), shared)) > longest:
                best, longest = entry, lengths
        if best is None:
            return None, 0
        best.last_use = next(_uses)
        self.entries.sort(key=lambda entry: entry.last_use)
        return best.state, longest[1]
