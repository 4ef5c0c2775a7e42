"""The budget for keys and values, in the target and its drafters together, and for the
hidden states that are kept for drafters."""

from bisect import bisect_right
from collections.abc import Iterable

from draftline.engine.engine import Engine
from draftline.engine.sequence import Sequence
from draftline.errors import UsageError
from draftline.logger import log


class KvBudget:
    """Nothing is reserved: caches take memory as they grow, and this says whether they may."""

    def __init__(self, engine: Engine, limit: int | None, max_context: int | None) -> None:
        self._target, self._drafters = engine.target, engine.drafters
        self._nodes, self._caches = engine.policy.max_nodes, engine.caches
        self.kv_memory = limit
        """As the user gave it."""
        self.limit = limit or self._target.free_memory() // 2
        self.context_length = self._context_length(max_context)

    @property
    def used(self) -> int:
        return self._caches.used_bytes

    def make_room(self, running: Iterable[Sequence], *, for_guess: bool = False) -> bool:
        """Whether these can compute all their tokens and verify a draft, once enough cached
        prefixes are evicted. A guess may evict only the guesses of other requests."""
        needed, prefixes = sum(map(self._growth, running)), self._caches.prefixes
        while self.used + needed > self.limit:
            # Until it is written, a prefix holds its memory even if it is evicted.
            if prefixes.store and not for_guess and prefixes.store.finish_one_write():
                continue
            if not prefixes.evict(guesses_only=for_guess, spare_newest=for_guess):
                return False
        return True

    def has_room(self, running: Iterable[Sequence], steps: int) -> bool:
        """Whether these can decode for so many steps, with no prefix evicted."""
        ahead = steps * (self._nodes + 1)
        return self.used + sum(self._growth(seq, ahead) for seq in running) <= self.limit

    def trim(self) -> None:
        """Cached prefixes alone may take half of the budget, or what the last request left."""
        while self.used > self.limit // 2 and self._caches.prefixes.evict(spare_newest=True):
            pass

    def _growth(self, seq: Sequence, ahead: int = 0) -> int:
        length = len(seq.request.tokens) + ahead
        held = seq.cache.nbytes + seq.computed.hidden_states.nbytes
        drafts = (
            drafter.kv_bytes_for(min(length, drafter.max_backlog) + ahead + 2 * self._nodes)
            for drafter in seq.drafters.values()
        )
        return max(self._caches.bytes_for(length + self._nodes) - held, 0) + sum(drafts)

    def _context_length(self, max_context: int | None) -> int:
        """One request alone must always fit, or preempting the others would not be enough."""
        longest = self._target.info.context_length
        if max_context and max_context > longest:
            raise UsageError(
                f"max_context is {max_context}, but the model's context is {longest}; lower it"
            )

        def size(length: int) -> int:
            tokens = length + self._nodes
            drafts = sum(drafter.kv_bytes_for(tokens + self._nodes) for drafter in self._drafters)
            return self._caches.bytes_for(tokens) + drafts

        fitting = bisect_right(range(1, longest + 1), self.limit, key=size)
        if fitting < (needed := max_context or 2):
            raise UsageError(
                f"a context of {needed} tokens needs {size(needed):,} bytes and "
                f"kv_memory is {self.limit:,}; raise kv_memory"
                + (", or lower max_context" if max_context else "")
            )
        if not max_context and fitting < longest:
            log.info(
                "kv_memory (%.2g GB) limits the context to %d tokens", self.limit / 1e9, fitting
            )
        return max_context or fitting
