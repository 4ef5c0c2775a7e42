"""Drafts with Medusa heads (Cai et al. 2024).

From the state that gave the last token, head i guesses the token i + 1 places after that one,
whatever lies between. The planner makes a tree of their candidates.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from draftline.backends.heads.eagle import FINAL
from draftline.backends.heads.medusa import Medusa
from draftline.backends.model import MedusaModel
from draftline.sampling.arrays import Array
from draftline.spec_decode.drafters.network import widened
from draftline.spec_decode.protocol import DraftContext, Path


@dataclass(eq=False)
class MedusaDrafter:
    name: str
    revision: str | None
    model: MedusaModel
    head: Medusa

    hidden_layers = (FINAL,)

    def start(self, context: DraftContext) -> "MedusaSession":
        return MedusaSession(self, context)


class MedusaSession:
    def __init__(self, drafter: MedusaDrafter, context: DraftContext) -> None:
        self._model, self._vocabulary = drafter.model, drafter.head.vocabulary
        self._context, self._logits = context, dict[int, Array]()

    def propose(self, paths: Sequence[Path]) -> list[Array]:
        return [self._at(len(path)) if len(path) < self._model.heads else () for path in paths]

    def commit(self, tokens: Sequence[int]) -> None:
        self._logits = {}

    def _at(self, depth: int) -> Array:
        if depth not in self._logits:
            logits = self._model.logits(self._context.hidden_states(FINAL)[-1], depth)
            (self._logits[depth],) = widened(
                logits[None], self._vocabulary, self._context.vocab_size
            )
        return self._logits[depth]
