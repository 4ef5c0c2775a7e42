"""Drafts with DFlash (Chen et al. 2026).

One pass takes the newest token followed by masks, and each mask gives the logits for its position,
whatever lies between. The planner makes a tree of their candidates.
"""

from draftline.backends.model import COMMITTED, ModelInfo, Output
from draftline.backends.selection import Target
from draftline.models.heads.dflash import DFlash
from draftline.sampling.logits import draft_rows
from draftline.spec_decode.base import ROOT, Cost, Nodes, SessionContext
from draftline.spec_decode.drafters.head import HeadDrafter, HeadSession
from draftline.spec_decode.drafters.network import PendingPass


class DFlashDrafter(HeadDrafter):
    def __init__(self, name: str, revision: str | None, head: DFlash, target: Target) -> None:
        super().__init__(name, revision, head, target)
        self.masks = [head.mask_token] * (head.block_size - 1)
        self.depth = head.block_size - head.first_guess

    def start(self, context: SessionContext) -> "DFlashSession":
        return DFlashSession(self, context)

    def cost(self, target: ModelInfo) -> Cost:
        return super().cost(target)._replace(depth=self.depth)


class DFlashSession(HeadSession):
    _keeps_root = False

    def __init__(self, drafter: DFlashDrafter, context: SessionContext) -> None:
        super().__init__(drafter, context)
        self._masks, self._depth = drafter.masks, drafter.depth

    def next_pass(self, nodes: Nodes) -> PendingPass | None:
        if self._tree.is_placed(self._source):
            return None
        context, features = self._prefill()
        self._tree.place(self._source, [ROOT], len(context), COMMITTED)
        tokens = [*context, self._tokens[-1], *self._masks]
        chain, rows = range(COMMITTED, len(tokens) - 1), range(len(tokens))[-self._depth :]
        return self._input(tokens, chain, rows, features, from_target=True), nodes

    def take(self, nodes: Nodes, output: Output) -> None:
        rows = draft_rows(output.logits)
        self._expand_by_depth(nodes, self._depth, lambda depth: rows[depth : depth + 1])
