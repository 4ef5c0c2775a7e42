"""Drafts with DFlash 2, whose selector scores each position's best tokens again, given the token
before. So every node of the tree gets candidates of its own from the one pass."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from draftline.backends.model import Output, States
from draftline.backends.selection import Target
from draftline.checkpoint.tensors import HeldTable
from draftline.models.heads.dflash import DFlash2
from draftline.sampling.logits import Rows, to_host
from draftline.spec_decode.base import SessionContext
from draftline.spec_decode.drafters.dflash import DFlashDrafter, DFlashSession, Guesses


class DFlash2Drafter(DFlashDrafter):
    def __init__(self, name: str, revision: str | None, head: DFlash2, target: Target) -> None:
        super().__init__(name, revision, head, target)
        self.predecessors, self.successors = map(HeldTable, (head.predecessors, head.successors))
        self.top_k = head.top_k

    def start(self, context: SessionContext) -> "DFlash2Session":
        return DFlash2Session(self, context)


class DFlash2Session(DFlashSession):
    _drafter: DFlash2Drafter

    def _guesses(self, output: Output) -> Guesses:
        drafter, logits, states = self._drafter, to_host(output.logits), to_host(output.hidden[0])

        @cache
        def candidates(depth: int) -> tuple[NDArray[np.intp], States]:
            tokens = np.argpartition(logits[depth], -drafter.top_k)[-drafter.top_k :]
            return tokens, drafter.successors.rows(tokens) * states[depth]

        def guess(path: tuple[int, ...]) -> tuple[Rows, float]:
            tokens, codes = candidates(len(path))
            before = drafter.predecessors.rows([self._last_of(path)])
            scores = logits[len(path), tokens] + (codes * before).sum(axis=1)
            shares = np.exp(scores - scores.max())
            return [[*zip(tokens.tolist(), (shares / shares.sum()).tolist(), strict=True)]], 1

        return guess
