"""Drafts from text that the user expects, and finds its place again after each difference."""

from collections.abc import Sequence
from typing import NamedTuple

from draftline.spec_decode.drafters.ngram_index import LONGEST_MATCH, NgramIndex, match_odds
from draftline.spec_decode.protocol import DraftContext, Path, Pick

_SETTLED = 4  # tokens in a row after which a place is taken as the right one
_SURE = 16  # and after which no other is looked for
_NEARBY = 48  # tokens that a small edit may skip


class _Place(NamedTuple):
    cursor: int  # the token of the prediction that should come next
    run: int  # how many tokens before it match
    anchor: int  # the last settled cursor

    @property
    def odds(self) -> float:
        """An edit usually resumes at or a little after where it left the text."""
        skipped = self.cursor - self.run - self.anchor
        if self.cursor < self.anchor:
            return match_odds(self.run) / 2
        return match_odds(self.run + 1) * (1 + 2 * max(1 - max(skipped, 0) / _NEARBY, 0)) / 1.5


class PredictionDrafter:
    name = "prediction"

    def start(self, context: DraftContext) -> "PredictionSession":
        return PredictionSession(context.prediction)


class PredictionSession:
    def __init__(self, prediction: Sequence[int]) -> None:
        self._index = NgramIndex(prediction)
        self._tail: tuple[int, ...] = ()
        self._places: dict[Path, _Place] = {(): _Place(0, 0, 0)}

    def propose(self, paths: Sequence[Path]) -> list[list[Pick]]:
        return [self._picks(self._place_after(path)) for path in paths]

    def commit(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._places = {(): self._place_after((token,))}
            self._tail = (*self._tail, token)[-LONGEST_MATCH:]

    def _picks(self, place: _Place) -> list[Pick]:
        ahead = self._index.tokens[place.cursor : place.cursor + 2]
        if not place.run:  # either something is being inserted, or one token was replaced
            return [Pick(token, 0.15) for token in ahead]
        return [Pick(token, place.odds / (1 + place.odds)) for token in ahead[:1]]

    def _place_after(self, path: Path) -> _Place:
        if path not in self._places:
            self._places[path] = self._advance(self._place_after(path[:-1]), path)
        return self._places[path]

    def _advance(self, place: _Place, path: Path) -> _Place:
        cursor, run, anchor = place
        options = []
        if self._index.tokens[cursor : cursor + 1] == [path[-1]]:
            options.append(_Place(cursor + 1, min(run + 1, LONGEST_MATCH), anchor))
        if not options or run < _SURE:
            matches = self._index.matches((*self._tail, *path)[-LONGEST_MATCH:], near=anchor)
            options += [_Place(at, length, anchor) for at, length in sorted(matches.items())]
        best = max(options, key=lambda it: it.odds, default=_Place(anchor, 0, anchor))
        return best._replace(anchor=best.cursor) if best.run >= _SETTLED else best
