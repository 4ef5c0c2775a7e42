"""What the engine needs from whatever sizes its drafts, and the two policies of a fixed size."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from draftline._loops import Calibration
from draftline.spec_decode.speculation import Speculation, ask

Outcome = tuple[Speculation, Sequence[int]]
"""A request, and the tokens that its step committed."""


class Policy(ABC):
    adaptive = False
    """Whether it may decline to draft."""
    is_chain = False

    def __init__(self, max_nodes: int) -> None:
        self.max_nodes, self.calibration = max_nodes, Calibration()

    @abstractmethod
    def draft(self, batch: Sequence[Speculation], tokens: int) -> list[int]:
        """Grows each request's tree, and returns how many of its nodes the target is to verify.
        With no drafts the pass would have `tokens`, other requests' included."""

    def observe_pass(self, tokens: int, seconds: float) -> None:
        """A target pass took this long."""
        return

    def observe_step(self, outcomes: Sequence[Outcome], seconds: float) -> None:
        """The drafters and the pass together took this long."""
        return


def grow(speculation: Speculation, sources: Collection[int]) -> None:
    """Lets these drafters extend each other's guesses, until none has a node left to try."""
    is_growing = True
    while is_growing:
        is_growing = False
        for source in sources:
            if nodes := speculation.tree.frontier(source):
                ask(source, [(speculation, nodes)])
                is_growing = True


class FixedTree(Policy):
    """Grows best first, until no node could have a child that is among the best. It reads no clock
    and learns nothing, so an experiment repeats."""

    def draft(self, batch: Sequence[Speculation], tokens: int) -> list[int]:
        for speculation in batch:
            grow(speculation, speculation.drafters)
        return [self.max_nodes] * len(batch)


class FixedChain(FixedTree):
    """Follows the likeliest token at each position."""

    is_chain = True
