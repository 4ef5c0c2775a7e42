"""Drafts from text that the user expects, and finds its place again after each difference."""

from collections.abc import Sequence
from typing import NamedTuple

from draftline._loops import LONGEST_MATCH, match_odds, matches
from draftline.sampling.logits import Array, Picks
from draftline.spec_decode.base import BaseDrafter, BaseSession, Nodes, SessionContext
from draftline.spec_decode.protocol import Path

_CONFIRMED = 4  # tokens in a row after which a place is taken as the right one
_SURE = 16  # and after which no other is looked for
_NEARBY = 48  # tokens that a small edit may skip
_REACH = 1 << 15  # tokens on each side of the last place, within which a new one is looked for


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

    def start(self, context: SessionContext) -> "PredictionSession":
        return PredictionSession(context)


class PredictionSession(BaseSession):
    def __init__(self, context: SessionContext) -> None:
        super().__init__(context)
        self._text = context.prediction
        self._tail: tuple[int, ...] = ()
        self._alignments: dict[Path, _Alignment] = {(): _Alignment(0, 0, 0)}

    def propose(self, nodes: Nodes) -> None:
        self._expand(nodes, self._picks_after)

    def observe(self, tokens: Sequence[int], logits: Array | None) -> None:
        for token in tokens:
            self._alignments = {(): self._alignment_after((token,))}
            self._tail = (*self._tail, token)[-LONGEST_MATCH:]

    def _picks_after(self, path: Path) -> Picks:
        alignment = self._alignment_after(path)
        ahead = self._text[alignment.cursor : alignment.cursor + 2].tolist()
        if not alignment.run:  # either something is being inserted, or one token was replaced
            return [(token, 0.15) for token in ahead]
        return [(token, alignment.odds / (1 + alignment.odds)) for token in ahead[:1]]

    def _alignment_after(self, path: Path) -> _Alignment:
        if path not in self._alignments:
            self._alignments[path] = self._advance(self._alignment_after(path[:-1]), path)
        return self._alignments[path]

    def _advance(self, alignment: _Alignment, path: Path) -> _Alignment:
        cursor, run, anchor = alignment
        options = []
        if cursor < len(self._text) and self._text[cursor] == path[-1]:
            options.append(_Alignment(cursor + 1, min(run + 1, LONGEST_MATCH), anchor))
        if not options or run < _SURE:
            found = matches(self._text, (*self._tail, *path), anchor, _REACH)
            options += [_Alignment(position, length, anchor) for position, length in sorted(found)]
        best = max(options, key=lambda option: option.odds, default=_Alignment(anchor, 0, anchor))
        return best._replace(anchor=best.cursor) if best.run >= _CONFIRMED else best
