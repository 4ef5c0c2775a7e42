"""The candidates of all the requests in one pass, weighed against what its rows cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import truediv

from draftline.spec_decode.planner.candidates import RANK, Candidates, Node
from draftline.spec_decode.planner.costs import MAX_ROWS

_LOCALITY = 0.5  # how far the pace moves towards what the present step promises; set by replay


@dataclass
class Pace:
    """A typical recent step."""

    tokens: float
    time: float


@dataclass
class Step:
    everyone: list[Candidates]
    rows: int  # before any is drafted
    unit: float  # the seconds of a one-row pass
    recent: Pace
    costs: list[float]  # of the pass, by drafted rows
    prices: list[float]  # of a further row, by the same
    upfront: float = 0  # time that says nothing about the pace

    def ranked(self) -> list[tuple[Node, Candidates]]:
        nodes = [(node, it) for it in self.everyone for node in it.ranked()[: MAX_ROWS - 1]]
        if len(self.everyone) > 1:
            nodes.sort(key=lambda it: RANK(it[0]), reverse=True)
        return nodes[: len(self.costs) - 1]

    def pace(self, ranked: Sequence[tuple[Node, Candidates]]) -> float:
        """A little above plain decoding's at least, so that a draft has to win by a margin.

        Easy text comes in stretches. When this step promises more than the recent pace, so does
        the next, and a token is worth less time."""
        pace = max(self.recent.tokens / self.recent.time, 1.05 * self.rows / self.costs[0])
        tokens = accumulate((node.value for node, _ in ranked), initial=self.rows)
        return pace + _LOCALITY * max(max(map(truediv, tokens, self.costs)) - pace, 0)

    def best_draft(self) -> list[tuple[Node, Candidates]]:
        ranked = self.ranked()
        pace, tokens = self.pace(ranked), [0, *accumulate(node.value for node, _ in ranked)]
        sizes = range(sum(it.pinned for it in self.everyone), len(tokens))
        return ranked[: max(sizes, key=lambda size: tokens[size] - pace * self.costs[size])]
