"""Drafts with a smaller model, in its own tokens.

Its logits are used as they are. Correcting them by their recent errors gains under 2% in replay.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from draftline.backends.model import COMMITTED, Cache, Model, SequenceInput, prefill
from draftline.backends.prefix_cache import Prefix, PrefixCache
from draftline.backends.selection import Target
from draftline.errors import UsageError
from draftline.spec_decode.base import BaseSession, EngineContext
from draftline.spec_decode.drafters.network import NetworkDrafter, NetworkSession, PendingPass
from draftline.spec_decode.protocol import Path
from draftline.text.tokenizer import Tokenizer

# Of a long prompt the draft prefills the instruction at its head and the question at its tail.
# Lookup covers what is copied from the middle. In simulation, prefilling all of it costs 2 to 6% on
# 128-token answers, and other splits are within about 2% of this one.
_HEAD, _TAIL = 128, 160


@dataclass
class _DraftCache:
    """The draft's cache, and where in the text each of its tokens is. The draft may skip some."""

    cache: Cache
    indices: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.indices[-1] + 1 if self.indices else 0

    def fork(self, end: int) -> "_DraftCache":
        cache = self.cache.fork(bisect_left(self.indices, end))
        return _DraftCache(cache, self.indices[: cache.length])

    def truncate(self, end: int) -> None:
        self.cache.truncate(bisect_left(self.indices, end))
        del self.indices[self.cache.length :]


class ModelDrafter(NetworkDrafter[Model]):
    prefix_cache: PrefixCache[_DraftCache]
    max_backlog = _HEAD + _TAIL

    def __init__(
        self, name: str, revision: str | None, model: Model, tokenizer: Tokenizer | None = None
    ) -> None:
        super().__init__(name, revision, model, tokenizer)
        self.prefix_cache = PrefixCache()

    def start(self, context: EngineContext) -> BaseSession:
        return ModelSession(self, context.prompt, context)


def load_quantised_copy(name: str, target: Target) -> ModelDrafter:
    if name != "self:int4":
        raise UsageError(f"there is no draft {name}; the quantised copy is self:int4")
    return ModelDrafter(
        name, None, target.selector.load_int4_copy(target), target.checkpoint.tokenizer
    )


class ModelSession(NetworkSession):
    def __init__(
        self, drafter: ModelDrafter, prompt: Sequence[int], context: EngineContext
    ) -> None:
        super().__init__(drafter, prompt)
        self._model, self._prefix_cache = drafter.model, drafter.prefix_cache
        self._tokens = list(prompt)
        self._prefix = partial(Prefix.of, context.cache_salt, context.history, len(prompt))
        earlier, shared = self._prefix_cache.find(context.cache_salt, context.history, prompt)
        self._computed = earlier.fork(shared) if earlier else _DraftCache(self._model.new_cache())
        # Pending tokens: a chain over the last committed tokens, then a tree of paths.
        self._chain: list[int] = []

    @property
    def backlog(self) -> int:
        return 0 if self._slots else sum(map(len, self._uncomputed_indices())) - 1

    def next_pass(self, paths: Sequence[Path]) -> PendingPass | None:
        root, known = list[Path](), list[int]()
        if not self._slots:
            self._chain = self._prefill()
            root, known = [()], [self._tokens[index] for index in self._chain]
            self._slots[()] = len(known) - 1
        cache = self._computed.cache
        new = self._uncomputed(
            paths, self._model.info.context_length - cache.length - len(self._chain)
        )
        if not root and not new:
            return None
        tokens, parents = self._assign_slots(new, cache.pending + len(known))
        parents = [*range(COMMITTED, len(known) - 1), *parents]
        logits_indices = range(len(known) - len(root), len(parents))
        return SequenceInput(
            cache, self._in_vocabulary(known + tokens), parents, logits_indices
        ), root + new

    def observe(self, tokens: Sequence[int]) -> None:
        if self._slots:
            # The last token stays uncomputed, as the root of the next draft.
            paths = (tuple(tokens[:depth]) for depth in range(1, len(tokens)))
            kept = [self._slots[path] for path in paths if path in self._slots]
            self._computed.cache.keep([*range(len(self._chain)), *kept])
            self._computed.indices += self._chain
            self._computed.indices += range(len(self._tokens), len(self._tokens) + len(kept))
        super().observe(tokens)
        self._tokens += tokens

    def close(self) -> None:
        self._computed.truncate(self._computed.end)
        self._prefix_cache.put(self._prefix(self._tokens[: self._computed.end], self._computed))

    def _uncomputed_indices(self) -> tuple[range, range]:
        """The indices of the tokens to prefill. Of a long stretch, only its head and tail are.
        Where even that would overflow the draft's context, it starts again, with half as much."""
        context, end = self._model.info.context_length, len(self._tokens)
        head, tail = min(_HEAD, context // 8), min(_TAIL, context // 2)
        if len(self._computed.indices) + min(end - self._computed.end, head + tail) >= context:
            self._computed.truncate(head)
        first = range(self._computed.end, min(self._computed.end + head, end))
        return first, range(max(end - tail, first.stop), end)

    def _prefill(self) -> list[int]:
        """Prefills and commits all but the last few uncomputed tokens, and returns those."""
        uncomputed, chunk = list(chain(*self._uncomputed_indices())), self._model.info.prefill_chunk
        if count := max(len(uncomputed) - 1, 0) // chunk * chunk:
            tokens = self._in_vocabulary([self._tokens[index] for index in uncomputed[:count]])
            prefill(self._computed.cache, self._model, tokens)
            self._computed.indices += uncomputed[:count]
        return uncomputed[count:]

    def _in_vocabulary(self, tokens: list[int]) -> list[int]:
        """The target may have a few added tokens that the draft lacks."""
        return [token if token < self._model.info.vocab_size else 0 for token in tokens]
