"""Drafts with DFlash (Chen et al. 2026).

One pass takes the newest token followed by masks, and each mask gives the logits for its position,
whatever lies between. The planner makes a tree of their candidates.
"""

from collections.abc import Callable

from draftline.backends.model import COMMITTED, ModelInfo, Output
from draftline.backends.selection import Target
from draftline.models.heads.dflash import DFlash
from draftline.sampling.logits import Rows, draft_rows
from draftline.spec_decode.base import ROOT, Cost, Nodes, SessionContext
from draftline.spec_decode.drafters.head import HeadDrafter, HeadSession
from draftline.spec_decode.drafters.network import PendingPass

Guesses = Callable[[tuple[int, ...]], tuple[Rows, float]]
"""For a drafted path, the row for the next token, and how far the drafter trusts it."""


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
        guess_after = self._guesses(output)

        def propose_at(node: int) -> None:
            guess = guess_after(self._tree.path(node))
            self._sampler.propose(self._tree, self._source, [node], *guess)

        self._expand_by_depth(nodes, self._depth, propose_at)

    def _guesses(self, output: Output) -> Guesses:
        rows = draft_rows(output.logits)
        return lambda path: (rows[len(path) : len(path) + 1], 1)

    def _last_of(self, path: tuple[int, ...]) -> int:
        return path[-1] if path else self._tokens[-1]
