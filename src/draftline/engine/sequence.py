"""What the engine holds for a request while it runs, and for its part in one step."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from draftline.backends.model import COMMITTED, Cache, ModelInfo, Output, Resumption, SequenceInput
from draftline.backends.prefix_cache import Prefix
from draftline.engine.hidden_states import HiddenStateCache
from draftline.engine.request import Request
from draftline.engine.results import Chunk
from draftline.spec_decode.base import BaseDrafter, EarlyStates
from draftline.spec_decode.guard import GuardedSession
from draftline.spec_decode.planner.candidates import Candidates
from draftline.spec_decode.tree import DraftTree

Computed = tuple[Cache, HiddenStateCache]

_PROMPT_TAIL = 16
"""A chat template may spell the start of an answer otherwise once it is history, so a prompt's
snapshot is this many tokens before its end. Fewer tokens than this are not worth a pass."""


@dataclass(eq=False)
class Sequence:
    """Preemption drops it, and keeps the request."""

    request: Request
    cache: Cache
    hidden_states: HiddenStateCache
    drafters: dict[int, BaseDrafter]
    sessions: dict[int, GuardedSession] = field(default_factory=dict)
    snapshot_lengths: set[int] = field(default_factory=set)

    @property
    def uncomputed(self) -> int:
        """Tokens that are not in the target's cache. It is 1 once prefill is done."""
        return len(self.request.tokens) - self.cache.length

    def plan_snapshots(self, shared: int, multiple: int) -> None:
        """For recurrent layers, where later texts are likely to part from this one: after the
        `shared` tokens that an earlier one had too, and where the prompt ends. Each is
        rounded down to a `multiple`."""
        ends, start = (shared, len(self.request.prompt) - _PROMPT_TAIL), self.cache.length
        lengths = (end - end % multiple for end in ends)
        self.snapshot_lengths = {length for length in lengths if length >= start + _PROMPT_TAIL}
        if start and not self.snapshot_lengths:
            self.cache.snapshot()

    def is_worth_storing(self, new_tokens: int, target: ModelInfo) -> bool:
        """Whether its last step took a snapshot, or with no need of those, ended its prompt."""
        if target.state_bytes:
            return self.cache.length in self.snapshot_lengths
        return self.cache.length - new_tokens < len(self.request.prompt) <= self.cache.length

    def prefix(self) -> Prefix[Computed]:
        request, computed = self.request, (self.cache, self.hidden_states)
        salt, tokens = request.params.cache_salt, request.tokens[: self.cache.length]
        return Prefix.of(salt, request.history, len(request.prompt), tokens, computed)


@dataclass(eq=False)
class ScheduledSequence:
    """A chain of prefill tokens, then the draft tree if this pass reaches the end of the text."""

    sequence: Sequence
    prefill: list[int]
    tree: DraftTree | None
    candidates: Candidates | None = None
    resumption: Resumption | None = None
    pending_indices: list[int] | None = None
    """With a resumption, where each node of the tree is among the cache's pending tokens."""
    output: Output | None = None
    token_at: Callable[[int], int] | None = None
    result: Chunk | Exception | None = None

    @classmethod
    def of(cls, sequence: Sequence, count: int) -> "ScheduledSequence":
        """For the next `count` of its uncomputed tokens, or up to its next snapshot."""
        tokens, first = sequence.request.tokens, sequence.cache.length
        count = min([count, *(end - first for end in sequence.snapshot_lengths if end > first)])
        if count < sequence.uncomputed:
            return cls(sequence, tokens[first : first + count], None)
        return cls(sequence, tokens[first:-1], DraftTree(tokens[-1]))

    @cached_property
    def scored(self) -> range:
        """The prefill tokens whose logits give the prompt's logprobs."""
        unscored, first = self.sequence.request.unscored, self.sequence.cache.length
        return range(max(unscored.start - first, 0), min(unscored.stop - first, len(self.prefill)))

    def resume(self, early: EarlyStates) -> None:
        """The nodes that drafting put through the first layers keep their places in the cache."""
        assert self.tree and not self.prefill
        paths, new = self.tree.paths, itertools.count(self.sequence.cache.pending)
        begun = [early.pending_indices.get(path, -1) for path in paths]
        states = np.stack([early.states[path] for path in paths if path in early.states])
        self.resumption = Resumption(early.layer, begun, states)
        self.pending_indices = [next(new) if index < 0 else index for index in begun]

    def model_input(self) -> SequenceInput:
        cache, root = self.sequence.cache, len(self.prefill)
        if self.tree is None:
            return SequenceInput.chain(cache, self.prefill, self.scored)
        if indices := self.pending_indices:
            parents = [COMMITTED, *(indices[parent] for parent in self.tree.parents[1:])]
            nodes = range(len(self.tree))
            return SequenceInput(
                cache, self.tree.tokens, parents, nodes, resumption=self.resumption
            )
        parents = [*range(COMMITTED, root - 1), *(root + parent for parent in self.tree.parents)]
        logits_indices = [*self.scored, *range(root, root + len(self.tree))]
        return SequenceInput(cache, self.prefill + self.tree.tokens, parents, logits_indices)

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """A failure in here is this request's, and no other's."""
        try:
            yield
        except Exception as error:
            self.result = error
