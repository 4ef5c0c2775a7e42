"""Drafts of a fixed size. They read no clock and learn nothing, so an experiment repeats."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from operator import attrgetter

from draftline.engine.planning.calibration import Calibration
from draftline.engine.planning.candidates import Candidates, Node, Sessions
from draftline.engine.planning.policy import Plan
from draftline.engine.request import Request


class _Fixed(ABC):
    def __init__(self, size: int) -> None:
        self.most_nodes, self._calibration = size, Calibration()

    def draft(
        self, batch: Sequence[tuple[Request, Sessions]], rows: int, context: int
    ) -> list[Plan]:
        everyone = (Candidates(*each, self._calibration) for each in batch)
        return [(it, it.tree(self._grow(it))) for it in everyone]

    def hear_pass(self, rows: int, context: int, seconds: float) -> None:
        return

    def hear_step(
        self, outcomes: Sequence[tuple[Candidates, Sequence[int]]], seconds: float
    ) -> None:
        return

    @abstractmethod
    def _grow(self, candidates: Candidates) -> list[Node]: ...


class FixedChain(_Fixed):
    """Follows the likeliest token, or the drawn one."""

    def _grow(self, candidates: Candidates) -> list[Node]:
        node, chain = candidates.root, list[Node]()
        while len(chain) < min(self.most_nodes, candidates.request.remaining - 1):
            for drafter in candidates.sessions:
                candidates.ask(drafter, [node], most_pinned=len(chain) + 1)
            if not node.children:
                break
            node = max(node.children.values(), key=attrgetter("pinned", "chance"))
            chain.append(node)
        return chain


class FixedTree(_Fixed):
    """Grows best first, until no node could have a child that is among the best."""

    def _grow(self, candidates: Candidates) -> list[Node]:
        growing = True
        while growing:
            growing = False
            for drafter in candidates.sessions:
                nodes = candidates.unasked(drafter, candidates.ranked()[: self.most_nodes - 1])
                if nodes:
                    candidates.ask(drafter, nodes, most_pinned=self.most_nodes)
                    growing = True
        return candidates.ranked()[: self.most_nodes]
