"""Drafts the tokens that a grammar leaves no choice about."""

from collections.abc import Sequence

from draftline.sampling.grammar import Grammar
from draftline.spec_decode.base import BaseDrafter, BaseSession
from draftline.spec_decode.protocol import DraftContext, Path, Pick


class GrammarDrafter(BaseDrafter, BaseSession):
    """One request's drafter and its session. The request keeps the grammar up to date."""

    name = "grammar"

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar

    def start(self, context: DraftContext) -> BaseSession:
        return self

    def propose(self, paths: Sequence[Path]) -> list[list[Pick]]:
        forced = map(self._grammar.forced, paths)
        return [[] if token is None else [Pick(token, 1)] for token in forced]
