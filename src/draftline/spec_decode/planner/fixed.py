"""Drafts of a fixed size. They read no clock and learn nothing, so an experiment repeats."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from operator import attrgetter

from draftline.engine.request import Request
from draftline.spec_decode.planner.calibration import Calibration
from draftline.spec_decode.planner.candidates import Candidates, Node, Sessions
from draftline.spec_decode.planner.policy import Plan


class _Fixed(ABC):
    def __init__(self, size: int) -> None:
        self.max_nodes, self._calibration = size, Calibration()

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
        while len(chain) < min(self.max_nodes, candidates.request.remaining - 1):
            for drafter in candidates.sessions:
                candidates.ask(drafter, [node], max_pinned=len(chain) + 1)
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
                nodes = candidates.unasked(drafter, candidates.ranked()[: self.max_nodes - 1])
                if nodes:
                    candidates.ask(drafter, nodes, max_pinned=self.max_nodes)
                    growing = True
        return candidates.ranked()[: self.max_nodes]
