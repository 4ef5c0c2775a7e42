"""Drafts with the target's first layers and a trained adapter (Kangaroo, Liu et al. 2024).

The adapter has a cache of its own, over the states that those layers give. Verification resumes
from the same states, so no token goes through the first layers twice.
"""

from collections.abc import Callable, Sequence
from copy import copy

import numpy as np

from draftline.backends.model import COMMITTED, Model, ModelInfo, SequenceInput
from draftline.backends.selection import Target
from draftline.models.heads.exit_adapter import ExitAdapter
from draftline.spec_decode.base import EarlyStates, EngineContext
from draftline.spec_decode.drafters.head import HeadDrafter, HeadSession
from draftline.spec_decode.drafters.network import PendingPass
from draftline.spec_decode.drafters.self_speculative import first_layers
from draftline.spec_decode.protocol import Path


class EarlyExitDrafter(HeadDrafter):
    def __init__(self, name: str, revision: str | None, head: ExitAdapter, target: Target) -> None:
        super().__init__(name, revision, head, target)
        self.layers = first_layers(name, target, *head.spec.target_layers, with_logits=False)

    def start(self, context: EngineContext) -> "EarlyExitSession":
        return EarlyExitSession(self, context)

    def share_of(self, target: ModelInfo) -> tuple[float, float]:
        """The first layers have nothing to prefill."""
        traffic, arithmetic = super().share_of(target)
        return traffic + self.hidden_layers[0] / target.layers, arithmetic

    def prepare(self, queries: Sequence[tuple["EarlyExitSession", Sequence[Path]]]) -> None:  # type: ignore[override]
        self.layers.prepare([(session.layers, paths) for session, paths in queries])
        super().prepare(queries)

    def for_replay(self, wrap: Callable[[Model], Model]) -> "EarlyExitDrafter":
        drafter = copy(self)
        drafter.layers = self.layers.for_replay(wrap)
        return drafter


class EarlyExitSession(HeadSession):
    def __init__(self, drafter: EarlyExitDrafter, context: EngineContext) -> None:
        super().__init__(drafter, context)
        self.layers = drafter.layers.start(context)

    @property
    def early_states(self) -> EarlyStates | None:
        return self.layers.early_states

    def observe(self, tokens: Sequence[int]) -> None:
        if self._slots:
            self._cache.keep(range(self._slots[()] + 1))
        self.layers.observe(tokens)
        super().observe(tokens)

    def next_pass(self, paths: Sequence[Path]) -> PendingPass | None:
        root, chain, features = list[Path](), list[int](), []
        if not self._slots:
            self._prefill()
            chain, committed = self._next_positions(self._uncached)
            self._slots[()] = len(chain)
            root, chain, features = [()], [*chain, self._tokens[-1]], [committed]
        new = [path for path in self._uncomputed(paths, 2**30) if path in self.layers.states]
        if not root and not new:
            return None
        tokens, parents = self._assign_slots(new, self._cache.pending + len(chain))
        parents = [*range(COMMITTED, len(chain) - 1), *parents]
        states = np.vstack([*features, *(self.layers.states[path] for path in root + new)])
        indices = range(len(chain) - len(root), len(parents))
        return SequenceInput(
            self._cache, chain + tokens, parents, indices, states, True
        ), root + new
