"""Drafts with Medusa heads (Cai et al. 2024).

From the state that gave the last token, head i guesses the token i + 1 places after that one,
whatever lies between. The planner makes a tree of their candidates.
"""

from collections.abc import Sequence
from functools import cache

from draftline.backends.model import ModelInfo
from draftline.backends.selection import Target
from draftline.models.heads.medusa import Medusa
from draftline.models.heads.target import FINAL
from draftline.sampling.logits import Array, draft_rows
from draftline.spec_decode.base import BaseDrafter, BaseSession, Cost, Nodes, SessionContext
from draftline.spec_decode.drafters.vocabulary_subset import VocabularySubset, frequent_bands


class MedusaDrafter(BaseDrafter):
    hidden_layers, reads_all_states = (FINAL,), False

    def __init__(self, name: str, revision: str | None, head: Medusa, target: Target) -> None:
        self.name, self.revision, weights = name, revision, target.selector.head_weights
        self.model = target.backend.load_medusa(name, head, target.model, weights)
        self.info, self.frequent_bands = self.model.info, None
        if head.vocabulary is None:
            self.frequent_bands = frequent_bands(target.checkpoint.tokenizer, self.info.vocab_size)

    def start(self, context: SessionContext) -> "MedusaSession":
        return MedusaSession(self, context)

    def cost(self, target: ModelInfo) -> Cost:
        return Cost(self.model.info.pass_bytes / target.pass_bytes, depth=self.model.heads)


class MedusaSession(BaseSession):
    def __init__(self, drafter: MedusaDrafter, context: SessionContext) -> None:
        super().__init__(context)
        self._model, self._context = drafter.model, context
        self._subset = VocabularySubset(drafter.frequent_bands, context.vocab_size, context.prompt)

    def propose(self, nodes: Nodes) -> None:
        state, bands = self._context.hidden_states(FINAL, -1)[0], self._subset.bands
        row_at = cache(lambda head: draft_rows(self._model.logits(state, head, bands)[None]))

        def propose_at(node: int) -> None:
            self._sampler.propose(self._tree, self._source, [node], row_at(self._tree.depth(node)))

        self._expand_by_depth(nodes, self._model.heads, propose_at)

    def observe(self, tokens: Sequence[int], logits: Array | None) -> None:
        self._subset.observe(tokens)
