"""The budget for keys and values, in the target and its drafters together, and for the
hidden states that are kept for drafters."""

from bisect import bisect_right
from collections.abc import Iterable
from typing import Any

from draftline.backends.model import ModelInfo
from draftline.backends.prefix_cache import PrefixCache
from draftline.engine.engine import Engine, Running
from draftline.errors import UsageError
from draftline.logger import log
from draftline.spec_decode.drafters.draft_model import ModelDrafter
from draftline.spec_decode.drafters.network import NetworkDrafter


class KvBudget:
    """Nothing is reserved: caches take memory as they grow, and this says whether they may."""

    def __init__(self, engine: Engine, limit: int | None, max_context: int | None) -> None:
        self._target, self._nodes = engine.target, engine.policy.max_nodes
        self._features, self._feature_bytes = engine.features, engine.feature_bytes
        self._drafts = [
            it for it in engine.drafters if isinstance(it, NetworkDrafter) and it.max_backlog
        ]
        self._prefixes: list[PrefixCache[Any]] = [
            engine.prefixes,
            *(it.prefixes for it in self._drafts if isinstance(it, ModelDrafter)),
        ]
        self.limit = limit or self._target.free_memory() // 2
        self.context_length = self._context_length(max_context)

    @property
    def used(self) -> int:
        drafts = sum(it.model.kv_bytes for it in self._drafts)
        return self._target.kv_bytes + drafts + sum(it.nbytes for it in self._features)

    def make_room(self, running: Iterable[Running]) -> bool:
        """Whether these can read all their tokens and check a draft, once enough cached prefixes
        are dropped."""
        needed = sum(map(self._growth, running))
        while self.used + needed > self.limit:
            if not self._drop_prefix(keep=0):
                return False
        return True

    def trim(self) -> None:
        """Cached prefixes alone may take half of the budget, or what the last request left."""
        while self.used > self.limit // 2 and self._drop_prefix(keep=1):
            pass

    def _drop_prefix(self, keep: int) -> bool:
        lists = [it.entries for it in self._prefixes if len(it.entries) > keep]
        if lists:
            del min(lists, key=lambda entries: entries[0].last_use)[0]
        return bool(lists)

    def _growth(self, running: Running) -> int:
        length = len(running.request.tokens)
        target = _size(self._target.info, length + self._nodes) - running.cache.nbytes
        features = (length + self._nodes) * self._feature_bytes - running.features.nbytes
        drafts = (
            _size(it.model.info, min(length, it.max_backlog) + 2 * self._nodes)
            for it in (self._drafts if running.drafters else ())
        )
        return max(target, 0) + features + sum(drafts)

    def _context_length(self, wanted: int | None) -> int:
        """One request alone must always fit, or pausing the others would not be enough."""
        longest = self._target.info.context_length
        if wanted and wanted > longest:
            raise UsageError(
                f"max_context is {wanted}, but the model's context is {longest}; lower it"
            )

        def size(length: int) -> int:
            drafts = (_size(it.model.info, length + 2 * self._nodes) for it in self._drafts)
            rows = length + self._nodes
            return _size(self._target.info, rows) + rows * self._feature_bytes + sum(drafts)

        fitting = bisect_right(range(1, longest + 1), self.limit, key=size)
        if fitting < (wanted or 2):
            raise UsageError(
                f"a context of {wanted or 2} tokens needs {size(wanted or 2):,} bytes and "
                f"kv_memory is {self.limit:,}; raise kv_memory"
                + ", or lower max_context"
                * bool(wanted)
            )
        if not wanted and fitting < longest:
            log.info(
                "kv_memory (%.2g GB) limits the context to %d tokens", self.limit / 1e9, fitting
            )
        return wanted or fitting


def _size(model: ModelInfo, rows: int) -> int:
    return -(-rows // model.page_size) * model.page_size * model.kv_bytes_per_token
