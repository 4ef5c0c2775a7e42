"""Drafts with an EAGLE head (Li et al. 2024, 2025), or with an MTP head, which works the same way.

Position i joins the target's hidden state there with token i + 1, and predicts token i + 2. Along
a path the head's own outputs stand in for the target's states. Those positions are never kept: once
the target has verified the tokens, they are computed again from its true states.
"""

from collections.abc import Sequence

import numpy as np

from draftline.backends.model import COMMITTED, SequenceInput
from draftline.backends.selection import Target
from draftline.models.heads.mtp import read_mtp
from draftline.spec_decode.base import EngineContext
from draftline.spec_decode.drafters.head import HeadDrafter, HeadSession
from draftline.spec_decode.drafters.network import PendingPass
from draftline.spec_decode.protocol import Path


class EagleDrafter(HeadDrafter):
    def start(self, context: EngineContext) -> "EagleSession":
        return EagleSession(self, context)


def load_mtp(name: str, target: Target) -> EagleDrafter:
    return EagleDrafter(name, target.checkpoint.revision, read_mtp(target.checkpoint), target)


class EagleSession(HeadSession):
    _token_offset = 1

    def observe(self, tokens: Sequence[int]) -> None:
        if self._slots:
            self._cache.keep(range(self._slots[()] + 1))
        super().observe(tokens)

    def next_pass(self, paths: Sequence[Path]) -> PendingPass | None:
        if not self._slots:
            self._prefill()
            tokens, features = self._next_positions(self._uncached)
            root = self._slots[()] = len(tokens) - 1
            chain = range(COMMITTED, root)
            return SequenceInput(self._cache, tokens, chain, [root], features, True), [()]
        if not (level := self._next_level(paths)):
            return None
        states = np.stack([self.states[path[:-1]] for path in level])
        tokens, parents = self._assign_slots(level, self._cache.pending)
        return SequenceInput(self._cache, tokens, parents, range(len(level)), states), level
