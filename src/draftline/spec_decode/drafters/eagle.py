"""Drafts with an EAGLE head (Li et al. 2024, 2025), or with an MTP head, which works the same way.

Position i joins the target's hidden state there with token i + 1, and predicts token i + 2. Along
a path the head's own outputs stand in for the target's states. Those positions are never kept: once
the target has verified the tokens, they are computed again from its true states.
"""

import numpy as np

from draftline.backends.model import COMMITTED
from draftline.backends.selection import Target
from draftline.models.heads.mtp import read_mtp
from draftline.spec_decode.base import ROOT, Nodes, SessionContext
from draftline.spec_decode.drafters.head import HeadDrafter, HeadSession
from draftline.spec_decode.drafters.network import PendingPass


class EagleDrafter(HeadDrafter):
    def start(self, context: SessionContext) -> "EagleSession":
        return EagleSession(self, context)


def load_mtp(name: str, target: Target) -> EagleDrafter:
    return EagleDrafter(name, target.checkpoint.revision, read_mtp(target.checkpoint), target)


class EagleSession(HeadSession):
    is_stepwise = True
    _token_offset = 1

    def next_pass(self, nodes: Nodes) -> PendingPass | None:
        tree, source = self._tree, self._source
        if not tree.is_placed(source):
            tokens, features = self._prefill()
            root = len(tokens) - 1
            tree.place(source, [ROOT], root, root - 1)
            chain = range(COMMITTED, root)
            return self._input(tokens, chain, [root], features, from_target=True), [ROOT]
        level, tokens, parents = tree.place(source, nodes, self._cache.pending, 0, one_level=True)
        if not level:
            return None
        states = np.stack([self.states[tree.parent(node)] for node in level])
        return self._input(tokens, parents, range(len(level)), states, from_target=False), level
