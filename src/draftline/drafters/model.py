"""Drafts with a smaller model, in its own tokens."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

from draftline.backends.model import COMMITTED, Cache, Model, Rows
from draftline.backends.prefix import Prefix, PrefixCache
from draftline.decoding.arrays import Array
from draftline.drafters.protocol import DraftContext, DraftSession, Path

# Of a long prompt the draft reads the instruction at its head and the question at its tail.
# Lookup covers what is copied from the middle.
_HEAD, _TAIL = 128, 160
MOST_BACKLOG = _HEAD + _TAIL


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


class ModelDrafter:
    def __init__(self, name: str, revision: str | None, model: Model) -> None:
        self.name, self.revision, self.model = name, revision, model
        self.prefixes: PrefixCache[_Reading] = PrefixCache()

    def start(self, context: DraftContext) -> DraftSession:
        return ModelSession(self, context.prompt, context.cache_salt)

    def clear_cache(self) -> None:
        self.prefixes.entries.clear()


class ModelSession:
    """Reads committed tokens only when asked to propose, so it costs nothing while unused."""

    def __init__(self, drafter: ModelDrafter, prompt: Sequence[int], salt: str) -> None:
        self._model, self._prefixes = drafter.model, drafter.prefixes
        self._tokens, self._salt = list(prompt), salt
        earlier, shared = self._prefixes.find(salt, prompt)
        self._reading = earlier.fork(shared) if earlier else _Reading(self._model.new_cache())
        # Pending rows: a chain over the last committed tokens, then a tree of paths.
        self._chain: list[int] = []
        self._rows: dict[Path, int] = {}
        self._logits: dict[Path, Array] = {}

    @property
    def backlog(self) -> int:
        return 0 if self._rows else sum(map(len, self._unread())) - 1

    def propose(self, paths: Sequence[Path]) -> list[Array]:
        """Logits, or nothing for a path that runs past the end of the context."""
        self.read_together([(self, paths)])
        return [self._logits.get(path, ()) for path in paths]

    @staticmethod
    def read_together(asks: Sequence[tuple["ModelSession", Sequence[Path]]]) -> None:
        """One pass for several sessions of a drafter, after which `propose` needs none."""
        planned = [(session, *it) for session, paths in asks if (it := session._plan(paths))]
        if planned:
            outputs = planned[0][0]._model.forward([rows for _, rows, _ in planned])
            for (session, _, paths), output in zip(planned, outputs, strict=True):
                session._logits.update(zip(paths, output.logits, strict=True))

    def _plan(self, paths: Sequence[Path]) -> tuple[Rows, list[Path]] | None:
        """The rows that are missing, and the paths that their logits are for."""
        tokens: list[int] = []
        parents: list[int] = []
        if not self._rows:
            self._chain = self._catch_up()
            tokens = [self._tokens[index] for index in self._chain]
            parents = list(range(COMMITTED, len(tokens) - 1))
            self._rows[()] = len(tokens) - 1
        cache = self._reading.cache
        first, room = (
            cache.pending,
            self._model.info.context_length - cache.length - len(self._chain),
        )
        for path in paths:
            for depth in range(1, min(len(path), room) + 1):
                if path[:depth] not in self._rows:
                    self._rows[path[:depth]] = first + len(tokens)
                    tokens.append(path[depth - 1])
                    parents.append(self._rows[path[: depth - 1]])
        if not tokens:
            return None
        new = {path: row - first for path, row in self._rows.items() if row >= first}
        return Rows(cache, self._readable(tokens), parents, list(new.values())), list(new)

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
        unread, cache = list(chain(*self._unread())), self._reading.cache
        while len(unread) > (most := self._model.info.prompt_rows):
            chunk, unread = unread[:most], unread[most:]
            tokens = self._readable([self._tokens[index] for index in chunk])
            self._model.forward([Rows.chain(cache, tokens)])
            cache.keep(range(len(chunk)))
            self._reading.indices += chunk
        return unread

    def _readable(self, tokens: list[int]) -> list[int]:
        """The target may have a few added tokens that the draft lacks."""
        return [token if token < self._model.info.vocab_size else 0 for token in tokens]
