"""Drafts from text that the user expects, and finds its place again after each difference."""

from collections.abc import Sequence
from typing import NamedTuple

from draftline.spec_decode.base import BaseDrafter, BaseSession
from draftline.spec_decode.drafters.ngram_index import LONGEST_MATCH, IndexedTokens, match_odds
from draftline.spec_decode.protocol import DraftContext, Path, Pick

_CONFIRMED = 4  # tokens in a row after which a place is taken as the right one
_SURE = 16  # and after which no other is looked for
_NEARBY = 48  # tokens that a small edit may skip


class _Alignment(NamedTuple):
    cursor: int  # the token of the prediction that should come next
    run: int  # how many tokens before it match
    anchor: int  # the last confirmed cursor

    @property
    def odds(self) -> float:
        """An edit usually resumes at or a little after where it left the text."""
        skipped = self.cursor - self.run - self.anchor
        if self.cursor < self.anchor:
            return match_odds(self.run) / 2
        return match_odds(self.run + 1) * (1 + 2 * max(1 - max(skipped, 0) / _NEARBY, 0)) / 1.5


class PredictionDrafter(BaseDrafter):
    name = "prediction"
    credited_first = True  # users are told how their prediction did

    def start(self, context: DraftContext) -> "PredictionSession":
        return PredictionSession(context.prediction)


class PredictionSession(BaseSession):
    def __init__(self, prediction: Sequence[int]) -> None:
        self._index = IndexedTokens.of(prediction).ngram_index()
        self._tail: tuple[int, ...] = ()
        self._alignments: dict[Path, _Alignment] = {(): _Alignment(0, 0, 0)}

    def propose(self, paths: Sequence[Path]) -> list[list[Pick]]:
        return [self._picks(self._alignment_after(path)) for path in paths]

    def observe(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._alignments = {(): self._alignment_after((token,))}
            self._tail = (*self._tail, token)[-LONGEST_MATCH:]

    def _picks(self, alignment: _Alignment) -> list[Pick]:
        ahead = self._index.tokens[alignment.cursor : alignment.cursor + 2]
        if not alignment.run:  # either something is being inserted, or one token was replaced
            return [Pick(token, 0.15) for token in ahead]
        return [Pick(token, alignment.odds / (1 + alignment.odds)) for token in ahead[:1]]

    def _alignment_after(self, path: Path) -> _Alignment:
        if path not in self._alignments:
            self._alignments[path] = self._advance(self._alignment_after(path[:-1]), path)
        return self._alignments[path]

    def _advance(self, alignment: _Alignment, path: Path) -> _Alignment:
        cursor, run, anchor = alignment
        options = []
        if self._index.tokens[cursor : cursor + 1] == path[-1:]:
            options.append(_Alignment(cursor + 1, min(run + 1, LONGEST_MATCH), anchor))
        if not options or run < _SURE:
            matches = self._index.matches((*self._tail, *path)[-LONGEST_MATCH:], near=anchor)
            options += [
                _Alignment(position, length, anchor) for position, length in sorted(matches.items())
            ]
        best = max(options, key=lambda option: option.odds, default=_Alignment(anchor, 0, anchor))
        return best._replace(anchor=best.cursor) if best.run >= _CONFIRMED else best
