"""What the engine needs from whatever sizes its drafts, and the two policies of a fixed size."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from operator import attrgetter

from draftline.spec_decode.planner.calibration import Calibration
from draftline.spec_decode.planner.candidates import Candidates, DraftRequest, Node
from draftline.spec_decode.tree import DraftTree

Plan = tuple[Candidates | None, DraftTree]
Outcome = tuple[Candidates, Sequence[int]]
"""A request's candidates, and the tokens that their step committed."""


class Policy(ABC):
    max_nodes: int
    """In one request's draft."""
    adaptive = False
    """Whether it may decline to draft."""

    @abstractmethod
    def draft(self, batch: Sequence[DraftRequest], tokens: int) -> list[Plan]:
        """Queries the drafters, and chooses what the target is to verify. With no drafts the pass
        would have `tokens`, other requests' included."""

    def observe_pass(self, tokens: int, seconds: float) -> None:
        """A target pass took this long."""
        return

    def may_learn(self, pass_seconds: float) -> bool:
        """Whether drafters may take the time to learn from this pass."""
        return True

    def observe_learning(self, seconds: float) -> None:
        """They took this long."""
        return

    def observe_step(self, outcomes: Sequence[Outcome], seconds: float) -> None:
        """Drafting, the pass and learning together took this long."""
        return


class _Fixed(Policy):
    """It reads no clock and learns nothing, so an experiment repeats."""

    def __init__(self, size: int) -> None:
        self.max_nodes, self._calibration = size, Calibration()

    def draft(self, batch: Sequence[DraftRequest], tokens: int) -> list[Plan]:
        all_candidates = (Candidates(request, self._calibration) for request in batch)
        return [
            (candidates, candidates.tree(self._grow(candidates))) for candidates in all_candidates
        ]

    @abstractmethod
    def _grow(self, candidates: Candidates) -> list[Node]: ...


class FixedChain(_Fixed):
    """Follows the likeliest token, or the drawn one."""

    def _grow(self, candidates: Candidates) -> list[Node]:
        node, chain = candidates.root, list[Node]()
        while len(chain) < min(self.max_nodes, candidates.request.remaining - 1):
            for drafter in candidates.sessions:
                candidates.query(drafter, [node], max_pinned=len(chain) + 1)
            if not node.children:
                break
            node = max(node.children.values(), key=attrgetter("pinned", "accept_probability"))
            chain.append(node)
        return chain


class FixedTree(_Fixed):
    """Grows best first, until no node could have a child that is among the best."""

    def _grow(self, candidates: Candidates) -> list[Node]:
        growing = True
        while growing:
            growing = False
            for drafter in candidates.sessions:
                nodes = candidates.unqueried(drafter, candidates.ranked()[: self.max_nodes - 1])
                if nodes:
                    candidates.query(drafter, nodes, max_pinned=self.max_nodes)
                    growing = True
        return candidates.ranked()[: self.max_nodes]
