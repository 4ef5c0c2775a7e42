"""Drafts with Medusa heads (Cai et al. 2024).

From the state that gave the last token, head i guesses the token i + 1 places after that one,
whatever lies between. The planner makes a tree of their candidates.
"""

from collections.abc import Sequence

from draftline.backends.selection import Target
from draftline.checkpoint.protocol import Checkpoint
from draftline.models.heads.medusa import Medusa
from draftline.models.heads.target import FINAL
from draftline.sampling.arrays import Array
from draftline.spec_decode.base import BaseDrafter, BaseSession
from draftline.spec_decode.drafters.network import to_full_vocabulary
from draftline.spec_decode.protocol import DraftContext, Path


class MedusaDrafter(BaseDrafter):
    hidden_layers = (FINAL,)

    def __init__(self, checkpoint: Checkpoint, head: Medusa, target: Target) -> None:
        self.name, self.revision, weights = (
            checkpoint.name,
            checkpoint.revision,
            target.selector.draft_weights,
        )
        self.model = target.backend.load_medusa(self.name, head, target.model, weights)
        self.info, self.vocabulary = self.model.info, head.vocabulary

    def start(self, context: DraftContext) -> "MedusaSession":
        return MedusaSession(self, context)


class MedusaSession(BaseSession):
    def __init__(self, drafter: MedusaDrafter, context: DraftContext) -> None:
        self._model, self._vocabulary = drafter.model, drafter.vocabulary
        self._context, self._logits = context, dict[int, Array]()

    def propose(self, paths: Sequence[Path]) -> list[Array]:
        return [self._at(len(path)) if len(path) < self._model.heads else () for path in paths]

    def observe(self, tokens: Sequence[int]) -> None:
        self._logits = {}

    def _at(self, depth: int) -> Array:
        if depth not in self._logits:
            logits = self._model.logits(self._context.hidden_states(FINAL)[-1], depth)
            (self._logits[depth],) = to_full_vocabulary(
                logits[None], self._vocabulary, self._context.vocab_size
            )
        return self._logits[depth]
