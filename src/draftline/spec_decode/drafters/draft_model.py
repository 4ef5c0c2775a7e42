"""Drafts with a smaller model, in its own tokens."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

from draftline.backends.model import COMMITTED, Cache, Model, Output, SequenceInput, prefill
from draftline.backends.prefix_cache import Prefix, PrefixCache
from draftline.spec_decode.drafters.network import NetworkDrafter, NetworkSession, Planned
from draftline.spec_decode.protocol import DraftContext, DraftSession, Path

# Of a long prompt the draft reads the instruction at its head and the question at its tail.
# Lookup covers what is copied from the middle.
_HEAD, _TAIL = 128, 160


@dataclass
class _Reading:
    """The draft's cache, and which token each committed row is. The draft may skip some."""

    cache: Cache
    indices: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.indices[-1] + 1 if self.indices else 0

    def fork(self, end: int) -> "_Reading":
        indices = self.indices[: bisect_left(self.indices, end)]
        return _Reading(self.cache.fork(len(indices)), indices)

    def truncate(self, end: int) -> None:
        del self.indices[bisect_left(self.indices, end) :]
        self.cache.truncate(len(self.indices))


class ModelDrafter(NetworkDrafter):
    model: Model
    max_backlog = _HEAD + _TAIL

    def __init__(self, name: str, revision: str | None, model: Model) -> None:
        super().__init__(name, revision, model)
        self.prefixes: PrefixCache[_Reading] = PrefixCache()

    def start(self, context: DraftContext) -> DraftSession:
        return ModelSession(self, context.prompt, context.cache_salt)

    def clear_cache(self) -> None:
        self.prefixes.entries.clear()


class ModelSession(NetworkSession):
    def __init__(self, drafter: ModelDrafter, prompt: Sequence[int], salt: str) -> None:
        super().__init__()
        self._model, self._prefixes = drafter.model, drafter.prefixes
        self._tokens, self._salt = list(prompt), salt
        earlier, shared = self._prefixes.find(salt, prompt)
        self._reading = earlier.fork(shared) if earlier else _Reading(self._model.new_cache())
        # Pending rows: a chain over the last committed tokens, then a tree of paths.
        self._chain: list[int] = []

    @property
    def backlog(self) -> int:
        return 0 if self._rows else sum(map(len, self._unread())) - 1

    def _plan(self, paths: Sequence[Path]) -> Planned | None:
        root, known = list[Path](), list[int]()
        if not self._rows:
            self._chain = self._catch_up()
            root, known = [()], [self._tokens[index] for index in self._chain]
            self._rows[()] = len(known) - 1
        cache = self._reading.cache
        new = self._missing(
            paths, self._model.info.context_length - cache.length - len(self._chain)
        )
        if not root and not new:
            return None
        tokens, parents = self._place(new, cache.pending + len(known))
        parents = [*range(COMMITTED, len(known) - 1), *parents]
        wanted = range(len(known) - len(root), len(parents))
        return SequenceInput(cache, self._readable(known + tokens), parents, wanted), root + new

    def _run(self, batch: Sequence[SequenceInput]) -> list[Output]:
        return self._model.forward(batch)

    def commit(self, tokens: Sequence[int]) -> None:
        if self._rows:
            # The last token stays unread, as the root of the next draft.
            paths = (tuple(tokens[:depth]) for depth in range(1, len(tokens)))
            kept = [self._rows[path] for path in paths if path in self._rows]
            self._reading.cache.keep([*range(len(self._chain)), *kept])
            self._reading.indices += self._chain
            self._reading.indices += range(len(self._tokens), len(self._tokens) + len(kept))
            self._rows, self._logits = {}, {}
        self._tokens += tokens

    def close(self) -> None:
        self._reading.truncate(self._reading.end)
        self._prefixes.put(Prefix(self._salt, self._tokens[: self._reading.end], self._reading))

    def _unread(self) -> tuple[range, range]:
        """The indices of the tokens to read. Of a long stretch, only its head and tail are. Where
        even that would overflow the draft's context, it starts again, with half as much."""
        context, end = self._model.info.context_length, len(self._tokens)
        head, tail = min(_HEAD, context // 8), min(_TAIL, context // 2)
        if len(self._reading.indices) + min(end - self._reading.end, head + tail) >= context:
            self._reading.truncate(head)
        first = range(self._reading.end, min(self._reading.end + head, end))
        return first, range(max(end - tail, first.stop), end)

    def _catch_up(self) -> list[int]:
        """Reads and commits all but the last few unread tokens, and returns their indices."""
        unread, most = list(chain(*self._unread())), self._model.info.prefill_chunk
        if count := max(len(unread) - 1, 0) // most * most:
            tokens = self._readable([self._tokens[index] for index in unread[:count]])
            prefill(self._reading.cache, self._model, tokens)
            self._reading.indices += unread[:count]
        return unread[count:]

    def _readable(self, tokens: list[int]) -> list[int]:
        """The target may have a few added tokens that the draft lacks."""
        return [token if token < self._model.info.vocab_size else 0 for token in tokens]
