"""The one index of prefixes, for the target and its drafters, in memory and on disk.

`Prefix.reusable` is the rule for who may reuse what. `cached_tokens` and timing both show how much
was reused, so a match that grew token by token would let one client guess another's text.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from draftline.backends.cache.hashed_text import HashedText, whole_pages

TARGET = "target"
"""The owner of the target's prefixes. A drafter owns its own."""

_MAX_CONVERSATIONS = 32  # whose prefixes are kept
_MAX_ENTRIES = 16  # of one owner in one conversation
_MAX_TURNS = 32  # in an entry; going back to an earlier turn costs less than a page
_FIRST_GUESSES, _LAST_GUESSES = 4, 2  # that are kept of one request
_SHORTEST_STATE = 2  # tokens, for a head. A state that can go back so far can go back anywhere


class State(Protocol):
    """What a model has computed from the first `length` tokens of a text."""

    @property
    def length(self) -> int: ...

    def restorable(self, length: int) -> int: ...

    def fork(self, length: int) -> Self: ...


OwnState = TypeVar("OwnState", bound=State)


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


@dataclass(frozen=True)
class Requester:
    """What the index knows of a request, beside its text."""

    history: History = NO_HISTORY
    leaves_prefixes: bool = True
    is_guess: bool = False
    """Whether it only guesses at the next turn of the request that has this `number`."""
    number: int = field(default_factory=count().__next__)


class Turn(NamedTuple):
    """One of the requests whose tokens are in a prefix."""

    digest: bytes
    prompt_length: int
    end: int

    def is_in(self, history: History, shared: int) -> bool:
        """Whether a request that shares so many tokens repeats all its messages, or its prompt."""
        return self.digest in history.beginnings or self.prompt_length <= shared


@dataclass(eq=False)
class Prefix:
    owner: object
    text: HashedText
    """It may go on beyond the state, as a snapshot's does."""
    state: Any
    turns: list[Turn]
    last_request: int
    """The number of the last request that made or used it."""
    conversation: int
    """The same, or that of a later request that went on from its last turn."""
    is_guess: bool
    """Whether idle prefill made it, and no request has used it yet."""

    @classmethod
    def of(
        cls, owner: object, requester: Requester, text: HashedText, prompt_length: int, state: State
    ) -> "Prefix":
        turn = Turn(requester.history.whole, prompt_length, state.length)
        return cls(
            owner, text, state, [turn], requester.number, requester.number, requester.is_guess
        )

    def reusable(self, text: HashedText, history: History) -> int:
        """How many tokens of `text` a request may take from here. That is whole pages, except up to
        the end of an earlier request whose messages, or whose prompt, it repeats in full."""
        shared = self.text.shared_length(text)
        repeated = (min(shared, turn.end) for turn in self.turns if turn.is_in(history, shared))
        return max([whole_pages(shared), *repeated])

    def absorb(self, other: "Prefix") -> bool:
        """Takes over the turns of `other`, if this prefix can serve every request that it could."""
        length, own_length = other.state.length, self.state.length
        if (
            other.owner is not self.owner
            or self.is_guess > other.is_guess
            or min(own_length, self.text.shared_length(other.text)) < length
            or (length < own_length and not self.state.restorable(_SHORTEST_STATE))
        ):
            return False
        self.turns = sorted({*self.turns, *other.turns}, key=lambda turn: turn.end)[-_MAX_TURNS:]
        return True


class PrefixStore(Protocol):
    """The tier on disk. It passes over an owner that was not added."""

    def add(self, owner: object, models: Sequence[Any], hidden_layers: Sequence[int]) -> None:
        """The owner's states are computed by the first of `models`, and depend on the rest."""

    def restore(self, owner: object, text: HashedText, limit: int, state: Any) -> tuple[Any, int]:
        """Returns a longer state than `state`, of at most `limit` tokens, or else `state`. Also
        returns how much of `text` was stored, which may be more where there was no snapshot."""

    def save(self, owner: object, text: HashedText, limit: int, state: Any) -> None:
        """Stores the state's whole pages up to `limit`, in the background."""

    def finish_one_write(self) -> bool:
        """Waits until the oldest write has let go of its state. Returns whether there was one."""


class PrefixCache:
    def __init__(self) -> None:
        self.entries: list[Prefix] = []
        """The one that was used longest ago comes first."""
        self.store: PrefixStore | None = None

    def restore(
        self,
        owner: object,
        requester: Requester,
        text: HashedText,
        empty: OwnState,
        limit: int | None = None,
        running: Iterable[Prefix] = (),
    ) -> tuple[OwnState, int]:
        """Returns a fork of the longest state that the request may reuse, or else `empty`. Also
        returns how much of `text` was seen before, which may be more where there was no snapshot.

        By default the `limit` leaves out the last token, whose pass gives the first logits."""
        limit = len(text.tokens) - 1 if limit is None else limit
        entry, length, seen = self.find(owner, requester, text, limit, running)
        state = entry.state.fork(length) if entry else empty
        if self.store and not requester.is_guess:
            state, stored = self.store.restore(owner, text, limit, state)
            seen = max(seen, stored)
        return state, seen

    def find(
        self,
        owner: object,
        requester: Requester,
        text: HashedText,
        limit: int,
        running: Iterable[Prefix] = (),
    ) -> tuple[Prefix | None, int, int]:
        """Returns the entry in memory that restores the most, and marks it as used. The numbers are
        the tokens that it restores, and the most that the request shares with any entry."""
        best, longest, seen = None, 0, 0
        for entry in (*reversed(self.entries), *running):
            if entry.owner is owner:
                shared = min(entry.reusable(text, requester.history), limit)
                seen = max(seen, shared)
                if shared and entry.turns[-1].is_in(requester.history, shared):
                    entry.conversation = requester.number
                if (length := entry.state.restorable(min(shared, entry.state.length))) > longest:
                    best, longest = entry, length
        if best and best in self.entries:
            self._mark_used(best, requester.number, requester.is_guess)
        return best, longest, seen

    def put(
        self,
        owner: object,
        requester: Requester,
        text: HashedText,
        prompt_length: int,
        state: State,
    ) -> None:
        """`state` must not change afterwards."""
        if not state.length or not requester.leaves_prefixes:
            return
        new = Prefix.of(owner, requester, text, prompt_length, state)
        for old in self.entries:
            # A right guess at another client's text must take up an entry, as a wrong one does.
            if old.reusable(text, NO_HISTORY) >= state.length and old.absorb(new):
                return self._mark_used(old, new.last_request, new.is_guess)
        self.entries = [*(old for old in self.entries if not new.absorb(old)), new]
        self._limit_entries()

    def evict(self, *, guesses_only: bool = False, spare_newest: bool = False) -> bool:
        """Drops the oldest guess, or else the entry that was used longest ago. Returns whether
        there was one. It can spare all that the newest request made or used."""
        candidates = [
            entry
            for entry in self.entries
            if (entry.is_guess or not guesses_only)
            and not (spare_newest and entry.last_request == self.entries[-1].last_request)
        ]
        if candidates:
            self.entries.remove(max(candidates, key=lambda entry: entry.is_guess))
        return bool(candidates)

    def _limit_entries(self) -> None:
        """Each of a conversation's turns may leave snapshots, which must not crowd out others."""
        groups = defaultdict[tuple[int, object, bool], list[Prefix]](list)
        for entry in self.entries:
            is_new_guess = entry.is_guess and entry.last_request == entry.conversation
            groups[entry.conversation, entry.owner, is_new_guess].append(entry)
        newest = [*dict.fromkeys(entry.conversation for entry in reversed(self.entries))]
        stale = set[Prefix]()
        for (conversation, _, are_guesses), group in groups.items():
            if conversation not in newest[:_MAX_CONVERSATIONS]:
                stale.update(group)
            stale.update(
                group[_FIRST_GUESSES:-_LAST_GUESSES] if are_guesses else group[:-_MAX_ENTRIES]
            )
        self.entries = [entry for entry in self.entries if entry not in stale]

    def _mark_used(self, entry: Prefix, request: int, is_guess: bool) -> None:
        if not is_guess:  # what a guess reads is no likelier to be needed for that
            self.entries.remove(entry)
            self.entries.append(entry)
            entry.last_request, entry.conversation, entry.is_guess = request, request, False
