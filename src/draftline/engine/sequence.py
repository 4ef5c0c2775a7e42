"""What the engine holds for a request while it runs, and for its part in one step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from draftline.backends.model import COMMITTED, Cache, Output, SequenceInput
from draftline.backends.prefix_cache import Prefix
from draftline.engine.hidden_states import HiddenStateCache
from draftline.engine.request import Request
from draftline.engine.results import Chunk
from draftline.spec_decode.base import BaseDrafter
from draftline.spec_decode.guard import GuardedSession
from draftline.spec_decode.planner.candidates import Candidates
from draftline.spec_decode.tree import DraftTree

Computed = tuple[Cache, HiddenStateCache]


@dataclass(eq=False)
class Sequence:
    """Preemption drops it, and keeps the request."""

    request: Request
    cache: Cache
    hidden_states: HiddenStateCache
    drafters: dict[int, BaseDrafter]
    sessions: dict[int, GuardedSession] = field(default_factory=dict)

    @property
    def uncomputed(self) -> int:
        """Tokens that are not in the target's cache. It is 1 once prefill is done."""
        return len(self.request.tokens) - self.cache.length

    def prefix(self) -> Prefix[Computed]:
        tokens = self.request.tokens[: self.cache.length]
        return Prefix(self.request.params.cache_salt, tokens, (self.cache, self.hidden_states))


@dataclass(eq=False)
class ScheduledSequence:
    """A chain of prefill tokens, then the draft tree if this pass reaches the end of the text."""

    sequence: Sequence
    prefill: list[int]
    tree: DraftTree | None
    candidates: Candidates | None = None
    output: Output | None = None
    token_at: Callable[[int], int] | None = None
    result: Chunk | Exception | None = None

    @classmethod
    def of(cls, sequence: Sequence, count: int) -> "ScheduledSequence":
        """For the next `count` of its uncomputed tokens."""
        tokens, first = sequence.request.tokens, sequence.cache.length
        if count < sequence.uncomputed:
            return cls(sequence, tokens[first : first + count], None)
        return cls(sequence, tokens[first:-1], DraftTree(tokens[-1]))

    def model_input(self) -> SequenceInput:
        cache, root = self.sequence.cache, len(self.prefill)
        if self.tree is None:
            return SequenceInput.chain(cache, self.prefill)
        parents = [*range(COMMITTED, root - 1), *(root + parent for parent in self.tree.parents)]
        logits_indices = range(root, root + len(self.tree))
        return SequenceInput(cache, self.prefill + self.tree.tokens, parents, logits_indices)

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """A failure in here is this request's, and no other's."""
        try:
            yield
        except Exception as error:
            self.result = error
