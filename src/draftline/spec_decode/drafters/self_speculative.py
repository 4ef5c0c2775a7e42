"""Drafts with part of the target: its first layers (Elhoushi et al. 2024), or all but some blocks.

It shares the target's weights, and reads the target's own keys and values for the committed text.
Its rows wait in that cache as pending ones, which the engine drops before the target's pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from draftline.backends.model import COMMITTED, Cache, Model, Output, SequenceInput
from draftline.spec_decode.drafters.network import NetworkDrafter, NetworkSession, Planned
from draftline.spec_decode.protocol import DraftContext, Path


@dataclass(frozen=True, kw_only=True)
class SharingContext(DraftContext):
    """What the engine really passes. Only drafters of this module may touch the cache."""

    cache: Cache


class SelfSpeculativeDrafter(NetworkDrafter):
    model: Model
    max_backlog = 0

    def start(self, context: DraftContext) -> "SelfSpeculativeSession":
        assert isinstance(context, SharingContext)
        return SelfSpeculativeSession(self.model, context.cache, context.prompt[-1])


class SelfSpeculativeSession(NetworkSession):
    def __init__(self, model: Model, cache: Cache, last_token: int) -> None:
        super().__init__()
        self._model, self._cache, self._last_token = model, cache, last_token

    def commit(self, tokens: Sequence[int]) -> None:
        self._rows, self._logits, self._last_token = {}, {}, tokens[-1]

    def _plan(self, paths: Sequence[Path]) -> Planned | None:
        first, root = self._cache.pending, list[Path]() if self._rows else [()]
        self._rows.setdefault((), first)
        new = self._missing(paths, self._model.info.context_length - self._cache.length - 1)
        tokens, parents = self._place(new, first + len(root))
        if root:
            tokens, parents = [self._last_token, *tokens], [COMMITTED, *parents]
        rows = SequenceInput(self._cache, tokens, parents, range(len(tokens)))
        return (rows, root + new) if tokens else None

    def _run(self, batch: Sequence[SequenceInput]) -> list[Output]:
        return self._model.forward(batch)
