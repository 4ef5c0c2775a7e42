"""What the engine needs from whatever sizes its drafts."""

from collections.abc import Sequence
from typing import Protocol

from draftline.engine.request import Request
from draftline.spec_decode.planner.candidates import Candidates, Sessions
from draftline.spec_decode.tree import DraftTree

Plan = tuple[Candidates | None, DraftTree]


class Policy(Protocol):
    @property
    def max_nodes(self) -> int:
        """In one request's draft."""

    def draft(
        self, batch: Sequence[tuple[Request, Sessions]], rows: int, context: int
    ) -> list[Plan]:
        """Asks the drafters, and chooses what the target is to check. With no drafts the pass
        would have `rows`, over `context` cached ones; other requests' are among both."""

    def hear_pass(self, rows: int, context: int, seconds: float) -> None:
        """A target pass took this long."""

    def hear_step(
        self, outcomes: Sequence[tuple[Candidates, Sequence[int]]], seconds: float
    ) -> None:
        """The whole step that began with these candidates committed these tokens."""
