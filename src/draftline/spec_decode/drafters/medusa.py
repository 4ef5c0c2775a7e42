"""Drafts with Medusa heads (Cai et al. 2024).

From the state that gave the last token, head i guesses the token i + 1 places after that one,
whatever lies between. The planner makes a tree of their candidates.
"""

from collections.abc import Sequence

from draftline.backends.selection import Target
from draftline.models.heads.medusa import Medusa
from draftline.models.heads.target import FINAL
from draftline.sampling.arrays import Array
from draftline.spec_decode.base import BaseDrafter, BaseSession
from draftline.spec_decode.drafters.vocabulary_subset import VocabularySubset, frequent_bands
from draftline.spec_decode.protocol import DraftContext, Path


class MedusaDrafter(BaseDrafter):
    hidden_layers = (FINAL,)

    def __init__(self, name: str, revision: str | None, head: Medusa, target: Target) -> None:
        self.name, self.revision, weights = name, revision, target.selector.head_weights
        self.model = target.backend.load_medusa(name, head, target.model, weights)
        self.info, self.frequent_bands = self.model.info, None
        if head.vocabulary is None:
            self.frequent_bands = frequent_bands(target.checkpoint.tokenizer, self.info.vocab_size)

    def start(self, context: DraftContext) -> "MedusaSession":
        return MedusaSession(self, context)


class MedusaSession(BaseSession):
    def __init__(self, drafter: MedusaDrafter, context: DraftContext) -> None:
        self._model, self._context, self._logits = drafter.model, context, dict[int, Array]()
        self._subset = VocabularySubset(drafter.frequent_bands, context.vocab_size, context.prompt)

    def propose(self, paths: Sequence[Path]) -> list[Array]:
        return [self._at(len(path)) if len(path) < self._model.heads else () for path in paths]

    def observe(self, tokens: Sequence[int]) -> None:
        self._logits = {}
        self._subset.observe(tokens)

    def _at(self, depth: int) -> Array:
        if depth not in self._logits:
            state = self._context.hidden_states(FINAL)[-1]
            self._logits[depth] = self._model.logits(state, depth, self._subset.bands)
        return self._logits[depth]
