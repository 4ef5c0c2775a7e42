"""Drafts with DSpark: DFlash, with a low-rank bias on each position's logits from the token before.

The bias differs for each path, so every node of the tree gets logits of its own from the one pass.
Its confidence head scales their probabilities, which is what the planner sizes a draft by.
"""

from functools import cache

import numpy as np

from draftline.backends.model import Output, States
from draftline.backends.selection import Target
from draftline.checkpoint.tensors import HeldTable
from draftline.models.heads.dflash import Affine, DSpark
from draftline.models.heads.medusa import Medusa, MedusaHead
from draftline.sampling.logits import Rows, draft_rows, to_host
from draftline.spec_decode.base import SessionContext
from draftline.spec_decode.drafters.dflash import DFlashDrafter, DFlashSession, Guesses

_Affine = tuple[States, States]


class DSparkDrafter(DFlashDrafter):
    def __init__(self, name: str, revision: str | None, head: DSpark, target: Target) -> None:
        super().__init__(name, revision, head, target)
        self.codes = HeldTable(head.token_codes)
        # A Medusa head with no blocks is an output matrix alone.
        matrix = Medusa((MedusaHead((), head.bias_matrix),), head.vocabulary)
        self.bias = target.backend.load_medusa(
            name, matrix, target.model, target.selector.head_weights
        )
        self.gate, self.recurrence, self.confidence = map(
            _read, (head.gate, head.recurrence, head.confidence)
        )

    def start(self, context: SessionContext) -> "DSparkSession":
        return DSparkSession(self, context)


class DSparkSession(DFlashSession):
    _drafter: DSparkDrafter

    def _guesses(self, output: Output) -> Guesses:
        drafter, states = self._drafter, to_host(output.hidden[0])

        @cache
        def after(path: tuple[int, ...]) -> tuple[States, States]:
            """Returns the code that the bias is made from, and the recurrence's memory."""
            (code,), state = drafter.codes.rows([self._last_of(path)]), states[len(path)]
            if drafter.gate:
                code = code * _sigmoid(_apply(drafter.gate, state, code))
            if not drafter.recurrence:
                return code, code
            memory = after(path[:-1])[1] if path else np.zeros_like(code)
            kept, new, code = np.split(_apply(drafter.recurrence, memory, code, state), 3)
            return np.tanh(code), np.tanh(new) + _sigmoid(kept) * (memory - np.tanh(new))

        def guess(path: tuple[int, ...]) -> tuple[Rows, float]:
            bias, trust = drafter.bias.logits(after(path)[0], 0, self.subset.bands), 1.0
            if drafter.confidence:
                (code,) = drafter.codes.rows([self._last_of(path)])
                trust = _sigmoid(_apply(drafter.confidence, states[len(path)], code)).item()
            return draft_rows((output.logits[len(path)] + bias)[None]), trust

        return guess


def _read(affine: Affine | None) -> _Affine | None:
    return affine and (affine[0].read_f32(), affine[1].read_f32())


def _apply(affine: _Affine, *parts: States) -> States:
    """The matrix reads as many of the parts as it is wide. BLAS would wake threads of its own."""
    matrix, bias = affine
    result: States = np.einsum("oi,i", matrix, np.concatenate(parts)[: matrix.shape[1]]) + bias
    return result


def _sigmoid(values: States) -> States:
    result: States = (1 + np.tanh(values / 2)) / 2
    return result
