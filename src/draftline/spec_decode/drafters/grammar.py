"""Drafts the tokens that a grammar leaves no choice about."""

from collections.abc import Sequence

from draftline.sampling.grammar import Grammar
from draftline.sampling.logits import Picks
from draftline.spec_decode.base import BaseDrafter, BaseSession, Nodes, SessionContext


class GrammarDrafter(BaseDrafter, BaseSession):
    """One request's drafter and its session. The request keeps the grammar up to date."""

    name = "grammar"

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar

    def start(self, context: SessionContext) -> BaseSession:
        BaseSession.__init__(self, context)
        return self

    def propose(self, nodes: Nodes) -> None:
        self._expand(nodes, self._picks_after)

    def _picks_after(self, path: Sequence[int]) -> Picks:
        token = self._grammar.forced(path)
        return [] if token is None else [(token, 1)]
