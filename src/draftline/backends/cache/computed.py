"""All that the target or a head has computed from the first tokens of a text."""

from dataclasses import dataclass, field, replace
from functools import partial

from draftline.backends.cache.hidden_states import HiddenStateCache
from draftline.backends.model import Cache


@dataclass(frozen=True)
class Computed:
    cache: Cache
    hidden_states: HiddenStateCache = field(default_factory=partial(HiddenStateCache, (), 0))
    lookahead: int = 0
    """A head's position depends on this many tokens after it."""

    @property
    def length(self) -> int:
        """The tokens of the text that it depends on."""
        return self._with_lookahead(self.cache.length)

    def restorable(self, length: int) -> int:
        return self._with_lookahead(self.cache.restorable(max(length - self.lookahead, 0)))

    def fork(self, length: int) -> "Computed":
        cache = self.cache.fork(max(length - self.lookahead, 0))
        return replace(self, cache=cache, hidden_states=self.hidden_states.fork(cache.length))

    def _with_lookahead(self, positions: int) -> int:
        return positions + self.lookahead if positions else 0
