"""Keeps the caches of finished requests, so that later ones prefill only what differs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne
from typing import Generic, Protocol, TypeVar

from draftline.backends.model import Cache

State = TypeVar("State")

_MAX_ENTRIES = 32
_uses = count()


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens both begin with."""
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))


@dataclass(eq=False)
class Prefix(Generic[State]):
    salt: str
    tokens: Sequence[int]
    state: State
    last_use: int = field(default_factory=_uses.__next__)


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
        def covers(long: Prefix[State], short: Prefix[State]) -> bool:
            whole = shared_length(long.tokens, short.tokens) == len(short.tokens)
            return whole and long.salt == short.salt

        if new.tokens and not any(covers(old, new) for old in self.entries):
            self.entries = [*(old for old in self.entries if not covers(new, old)), new]
            del self.entries[:-_MAX_ENTRIES]

    def find(
        self,
        salt: str,
        text: Sequence[int],
        others: Iterable[Prefix[State]] = (),
        restorable: Callable[[State, int], int] = lambda state, length: length,
    ) -> tuple[State | None, int]:
        """The state to fork, here or among `others`, and how many of its tokens begin `text`. The
        last token is never among them, since computing it is what gives the first logits."""
        best, longest, text = None, (0, 0), text[:-1]
        for entry in (*reversed(self.entries), *others):
            shared = shared_length(entry.tokens, text) if entry.salt == salt else 0
            if (lengths := (restorable(entry.state, shared), shared)) > longest:
                best, longest = entry, lengths
        if best is None:
            return None, 0
        best.last_use = next(_uses)
        self.entries.sort(key=lambda entry: entry.last_use)
        return best.state, longest[1]
