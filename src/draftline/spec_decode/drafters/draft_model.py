"""Drafts with a smaller model, in its own tokens.

Its logits are used as they are. Correcting them by their recent errors gains under 2% in replay.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field

from draftline.backends.cache.hashed_text import HashedText
from draftline.backends.model import COMMITTED, Cache, Model, SequenceInput, prefill
from draftline.backends.selection import Target
from draftline.errors import UsageError
from draftline.sampling.logits import Array
from draftline.spec_decode.base import BaseSession, Nodes, SessionContext
from draftline.spec_decode.drafters.network import NetworkDrafter, NetworkSession, PendingPass

# Of a long prompt the draft prefills the instruction at its head and the question at its tail.
# Lookup covers what is copied from the middle. In simulation, prefilling all of it costs 2 to 6% on
# 128-token answers, and other splits are within about 2% of this one.
_HEAD, _TAIL = 128, 160
_DEEPEST_TREE = 512


@dataclass
class _DraftCache:
    """The draft's cache, and where in the text each of its tokens is. The draft may skip some."""

    cache: Cache
    indices: list[int] = field(default_factory=list)

    @property
    def length(self) -> int:
        return self.indices[-1] + 1 if self.indices else 0

    def restorable(self, end: int) -> int:
        return end if self.cache.restorable(bisect_left(self.indices, end)) else 0

    def fork(self, end: int) -> "_DraftCache":
        cache = self.cache.fork(bisect_left(self.indices, end))
        return _DraftCache(cache, self.indices[: cache.length])

    def truncate(self, end: int) -> None:
        self.cache.truncate(bisect_left(self.indices, end))
        del self.indices[self.cache.length :]


class ModelDrafter(NetworkDrafter[Model]):
    max_backlog = _HEAD + _TAIL

    def start(self, context: SessionContext) -> BaseSession:
        return ModelSession(self, context)


def load_quantised_copy(name: str, target: Target) -> ModelDrafter:
    if name != "self:int4":
        raise UsageError(f"there is no draft {name}; the quantised copy is self:int4")
    return ModelDrafter(
        name, None, target.selector.load_int4_copy(target), target.checkpoint.tokenizer
    )


class ModelSession(NetworkSession):
    def __init__(self, drafter: ModelDrafter, context: SessionContext) -> None:
        super().__init__(drafter, context)
        self._drafter, self._model, self._context = drafter, drafter.model, context
        self._tokens = list(context.prompt)
        self._text = HashedText(context.cache_salt, self._tokens)
        empty = _DraftCache(self._model.new_cache())
        self._computed, _ = context.prefixes.restore(drafter, context.requester, self._text, empty)
        # Pending tokens start with a chain over the last committed ones, which ends at the root.
        self._chain: list[int] = []

    @property
    def backlog(self) -> int:
        if self._tree.is_placed(self._source):
            return 0
        return min(len(self._tokens) - self._computed.length, _HEAD + _TAIL) - 1

    def next_pass(self, nodes: Nodes) -> PendingPass | None:
        tree, cache, info, known = self._tree, self._computed.cache, self._model.info, []
        if not tree.is_placed(self._source):
            self._chain = self._prefill()
            known = [*map(self._tokens.__getitem__, self._chain[:-1])]
        if (room := info.context_length - cache.length - len(self._chain)) < _DEEPEST_TREE:
            nodes = [node for node in nodes if tree.depth(node) <= room]
        first = cache.pending + len(known)
        nodes, tokens, parents = tree.place(self._source, nodes, first, first - 1)
        if not nodes:
            return None
        tokens, parents = known + tokens, [*range(COMMITTED, len(known) - 1), *parents]
        if max(tokens) >= info.vocab_size:
            tokens = self._in_vocabulary(tokens)
        rows = range(len(known), len(tokens))
        return SequenceInput(cache, tokens, parents, rows, bands=self.subset.bands), nodes

    def observe(self, tokens: Sequence[int], logits: Array | None) -> None:
        # The last token stays uncomputed, as the root of the next draft.
        if slots := self._tree.slots_along(self._source, tokens[:-1]):
            self._computed.cache.keep([*range(slots[0]), *slots])
            self._computed.indices += self._chain
            self._computed.indices += range(len(self._tokens), len(self._tokens) + len(slots) - 1)
        self.subset.observe(tokens)
        self._tokens += tokens

    def close(self) -> None:
        context, computed = self._context, self._computed
        computed.truncate(computed.length)
        context.prefixes.put(
            self._drafter, context.requester, self._text, len(context.prompt), computed
        )

    def _prefill(self) -> list[int]:
        """Commits all but the last few uncomputed tokens, and returns the indices of those.

        Only the head and the tail of a long stretch are computed. Where even that would overflow
        the draft's context, it starts again, with half as much.
        """
        computed, info, end = self._computed, self._model.info, len(self._tokens)
        if computed.cache.pending:  # the last step committed nothing
            computed.cache.keep([])
        head, tail = min(_HEAD, info.context_length // 8), min(_TAIL, info.context_length // 2)
        if len(computed.indices) + min(end - computed.length, head + tail) >= info.context_length:
            computed.truncate(head)
        head_end = min((start := computed.length) + head, end)
        uncomputed = [*range(start, head_end), *range(max(end - tail, head_end), end)]
        if count := max(len(uncomputed) - 1, 0) // info.prefill_chunk * info.prefill_chunk:
            tokens = self._in_vocabulary([self._tokens[index] for index in uncomputed[:count]])
            prefill(computed.cache, self._model, tokens)
            computed.indices += uncomputed[:count]
        return uncomputed[count:]

    def _in_vocabulary(self, tokens: list[int]) -> list[int]:
        """The target may have a few added tokens that the draft lacks."""
        return [token if token < self._model.info.vocab_size else 0 for token in tokens]
