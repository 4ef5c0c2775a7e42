"""Drafts with Gemma 4's assistant.

Each token is joined with the state before it: the target's for the newest token, and then the
assistant's own. All of them attend to the target's cache from the newest token's position, and
none to another, so there is nothing to cache or to prefill.
"""

import numpy as np

from draftline.backends.model import COMMITTED, SequenceInput
from draftline.models.heads.target import FINAL
from draftline.spec_decode.base import ROOT, Nodes, SessionContext
from draftline.spec_decode.drafters.head import HeadDrafter
from draftline.spec_decode.drafters.network import NetworkSession, PendingPass


class AssistantDrafter(HeadDrafter):
    max_backlog, reads_all_states = 0, False

    def start(self, context: SessionContext) -> "AssistantSession":
        return AssistantSession(self, context)


class AssistantSession(NetworkSession):
    is_stepwise = True

    def __init__(self, drafter: AssistantDrafter, context: SessionContext) -> None:
        super().__init__(drafter, context)
        self._context = context

    def next_pass(self, nodes: Nodes) -> PendingPass | None:
        level, tokens, _ = self._tree.place(self._source, nodes, 0, COMMITTED, one_level=True)
        if not level:
            return None
        if level == [ROOT]:
            states = self._context.hidden_states(FINAL, -1)
        else:
            states = np.stack([self.states[self._tree.parent(node)] for node in level])
        cache, parents, rows = (
            self._context.target_cache,
            [COMMITTED] * len(level),
            range(len(level)),
        )
        return SequenceInput(cache, tokens, parents, rows, states, bands=self.subset.bands), level
