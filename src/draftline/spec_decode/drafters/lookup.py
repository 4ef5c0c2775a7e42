"""Drafts by looking up the end of the text in the prompt and the answer so far."""

from collections.abc import Sequence

from draftline.spec_decode.base import BaseDrafter, BaseSession
from draftline.spec_decode.drafters.ngram_index import (
    LONGEST_MATCH,
    GrowingIndex,
    IndexedTokens,
    match_odds,
)
from draftline.spec_decode.protocol import DraftContext, Path, Pick


class LookupDrafter(BaseDrafter):
    name = "lookup"

    def start(self, context: DraftContext) -> "LookupSession":
        return LookupSession(context.prompt)


class LookupSession(BaseSession):
    def __init__(self, prompt: Sequence[int]) -> None:
        self._index = GrowingIndex(IndexedTokens.of(prompt).ngram_index())

    def propose(self, paths: Sequence[Path]) -> list[list[Pick]]:
        return [self._continuations(path) for path in paths]

    def observe(self, tokens: Sequence[int]) -> None:
        self._index.extend(tokens)

    def _continuations(self, path: Path) -> list[Pick]:
        """Each match votes for the token that followed it. The last earlier occurrence comes first
        among equals, and each further one for the same token counts half as much."""
        index = self._index
        tail = (*index.recent[-LONGEST_MATCH:], *path)[-LONGEST_MATCH:]
        matches = index.matches(tail, near=len(index))
        odds: dict[int, float] = {}
        for position in sorted(matches, key=lambda position: (matches[position], position)):
            token = index[position]
            odds[token] = odds.pop(token, 0) / 2 + match_odds(matches[position])
        total = 1 + sum(odds.values())
        return [Pick(token, odds[token] / total) for token in reversed(odds)]
