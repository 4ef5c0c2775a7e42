"""Drafts of a fixed size. They read no clock and learn nothing, so an experiment repeats."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from operator import attrgetter

from draftline.decoding.tree import DraftTree
from draftline.engine.guard import GuardedSession
from draftline.engine.planning.calibration import Calibration
from draftline.engine.planning.candidates import Candidates, Node
from draftline.engine.request import Request


class _Fixed(ABC):
    def __init__(self, size: int) -> None:
        self._size, self._calibration = size, Calibration()

    def draft(
        self, request: Request, sessions: Sequence[GuardedSession]
    ) -> tuple[Candidates, DraftTree]:
        candidates = Candidates(request, sessions, self._calibration)
        return candidates, candidates.tree(self._grow(candidates))

    def hear_pass(self, rows: int, context: int, seconds: float) -> None:
        return

    def hear_step(self, candidates: Candidates, tokens: Sequence[int], seconds: float) -> None:
        return

    @abstractmethod
    def _grow(self, candidates: Candidates) -> list[Node]: ...


class FixedChain(_Fixed):
    """Follows the likeliest token, or the drawn one."""

    def _grow(self, candidates: Candidates) -> list[Node]:
        node, chain = candidates.root, list[Node]()
        while len(chain) < min(self._size, candidates.request.remaining - 1):
            for drafter in range(len(candidates.sessions)):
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
            for drafter in range(len(candidates.sessions)):
                nodes = candidates.unasked(drafter, candidates.ranked()[: self._size - 1])
                if nodes:
                    candidates.ask(drafter, nodes, most_pinned=self._size)
                    growing = True
        return candidates.ranked()[: self._size]
