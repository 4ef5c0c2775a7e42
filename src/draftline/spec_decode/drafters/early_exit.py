"""Drafts with the target's first layers and a trained adapter (Kangaroo, Liu et al. 2024).

The adapter has a cache of its own, over the states that those layers give.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from draftline.backends.model import COMMITTED, Model, ModelInfo
from draftline.backends.selection import Target
from draftline.models.heads.exit_adapter import ExitAdapter
from draftline.spec_decode.base import Cost, Nodes, SessionContext
from draftline.spec_decode.drafters.head import HeadDrafter, HeadSession
from draftline.spec_decode.drafters.network import PendingPass
from draftline.spec_decode.drafters.self_speculative import first_layers


class EarlyExitDrafter(HeadDrafter):
    def __init__(self, name: str, revision: str | None, head: ExitAdapter, target: Target) -> None:
        super().__init__(name, revision, head, target)
        self.layers = first_layers(name, target, *head.spec.target_layers, with_logits=False)

    def start(self, context: SessionContext) -> "EarlyExitSession":
        return EarlyExitSession(self, context)

    def cost(self, target: ModelInfo) -> Cost:
        """The first layers have nothing to prefill."""
        cost = super().cost(target)
        return cost._replace(traffic=cost.traffic + self.hidden_layers[0] / target.layers)

    def propose_for(self, queries: Sequence[tuple[Any, Nodes]]) -> None:
        self.layers.propose_for([(session.layers, nodes) for session, nodes in queries])
        super().propose_for(queries)

    def for_replay(self, wrap: Callable[[Model], Model]) -> "EarlyExitDrafter":
        drafter = copy(self)
        drafter.layers = self.layers.for_replay(wrap)  # type: ignore[assignment]
        return drafter


class EarlyExitSession(HeadSession):
    def __init__(self, drafter: EarlyExitDrafter, context: SessionContext) -> None:
        super().__init__(drafter, context)
        # The first layers have slots of their own, in the target's cache.
        self.layers = drafter.layers.start(replace(context, source=-2 - context.source))

    def next_pass(self, nodes: Nodes) -> PendingPass | None:
        known, features = list[int](), []
        if not self._tree.is_placed(self._source):
            known, committed = self._prefill()
            features = [committed]
        first = self._cache.pending + len(known)
        nodes, tokens, parents = self._tree.place(self._source, nodes, first, first - 1)
        if not nodes:
            return None
        parents = [*range(COMMITTED, len(known) - 1), *parents]
        states = np.vstack([*features, *(self.layers.states[node] for node in nodes)])
        rows = range(len(known), len(parents))
        return self._input(known + tokens, parents, rows, states, from_target=True), nodes
