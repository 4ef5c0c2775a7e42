"""Finds where the end of one text occurs in another, in bounded time."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence

LONGEST_MATCH = 48

_ORDERS = (16, 8, 4, 2, 1)
_MAX_POSITIONS = 8  # examined for each query


def match_odds(length: int) -> float:
    """Roughly, the odds that a match of this many tokens goes on: 1 to 4 for one token, even for
    two, 12 to 1 for twelve. The planner refines them."""
    return float(0.25 * length**1.55)


class NgramIndex:
    """For a few lengths of n-gram, the positions that follow each one. Adding a token takes one
    dictionary entry for each length, and a query looks at a fixed number of positions."""

    def __init__(self, tokens: Iterable[int]) -> None:
        self.tokens: list[int] = []
        self._positions: dict[tuple[int, ...], list[int]] = defaultdict(list)
        self.extend(tokens)

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            position, before = len(self.tokens), tuple(self.tokens[-_ORDERS[0] :])
            for order in _ORDERS:
                if order <= position:
                    self._positions[before[-order:]].append(position)
            self.tokens.append(token)

    def matches(self, tail: tuple[int, ...], near: int) -> dict[int, int]:
        """Positions that follow a suffix of `tail`, and that suffix's length. Longer matches come
        first, and among many, those closest to `near`."""
        found: dict[int, int] = {}
        for order in _ORDERS:
            positions = self._positions.get(tail[-order:], ()) if order <= len(tail) else ()
            first = min(
                bisect_left(positions, near) - _MAX_POSITIONS // 4, len(positions) - _MAX_POSITIONS
            )
            for position in positions[max(first, 0) : first + _MAX_POSITIONS]:
                if position not in found:
                    found[position] = self._length(tail, position, order)
            if len(found) >= _MAX_POSITIONS // 2:
                break
        return found

    def _length(self, tail: Sequence[int], position: int, known: int) -> int:
        tokens, limit = self.tokens, min(position, len(tail))
        while known < limit and tokens[position - known - 1] == tail[-known - 1]:
            known += 1
        return known
