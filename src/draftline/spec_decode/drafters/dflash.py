"""Drafts with DFlash (Chen et al. 2026).

One pass takes the newest token followed by masks, and each mask gives the logits for its position,
whatever lies between. The planner makes a tree of their candidates.
"""

from collections.abc import Sequence

from draftline.backends.model import COMMITTED, SequenceInput
from draftline.backends.selection import Target
from draftline.models.heads.dflash import DFlash
from draftline.sampling.arrays import Array
from draftline.spec_decode.base import EngineContext
from draftline.spec_decode.drafters.head import HeadDrafter, HeadSession
from draftline.spec_decode.drafters.network import PendingPass
from draftline.spec_decode.protocol import Path


class DFlashDrafter(HeadDrafter):
    def __init__(self, name: str, revision: str | None, head: DFlash, target: Target) -> None:
        super().__init__(name, revision, head, target)
        self.masks = [head.mask_token] * (head.block_size - 1)
        self.block_size = head.block_size - head.first_guess

    def start(self, context: EngineContext) -> "DFlashSession":
        return DFlashSession(self, context)


class DFlashSession(HeadSession):
    """Logits are kept under a path of masks that is as long as those that they are for."""

    def __init__(self, drafter: DFlashDrafter, context: EngineContext) -> None:
        super().__init__(drafter, context)
        self._masks = drafter.masks
        self._depths = [tuple(drafter.masks[:depth]) for depth in range(drafter.block_size)]

    def propose(self, paths: Sequence[Path]) -> list[Array]:
        return super().propose([tuple(self._masks[:1] * len(path)) for path in paths])

    def observe(self, tokens: Sequence[int]) -> None:
        if self._slots:
            self._cache.keep(range(self._slots[()]))
        super().observe(tokens)

    def next_pass(self, paths: Sequence[Path]) -> PendingPass | None:
        if self._slots:
            return None
        self._prefill()
        context, features = self._next_positions(self._uncached)
        self._slots[()], tokens = len(context), [*context, self._tokens[-1], *self._masks]
        chain = range(COMMITTED, len(tokens) - 1)
        guesses = range(len(tokens) - len(self._depths), len(tokens))
        return SequenceInput(self._cache, tokens, chain, guesses, features, True), self._depths
