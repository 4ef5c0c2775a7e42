"""What the engine needs from whatever sizes its drafts."""

from collections.abc import Sequence
from typing import Protocol

from draftline.decoding.tree import DraftTree
from draftline.engine.guard import GuardedSession
from draftline.engine.planning.candidates import Candidates
from draftline.engine.request import Request


class Policy(Protocol):
    def draft(
        self, request: Request, sessions: Sequence[GuardedSession]
    ) -> tuple[Candidates, DraftTree]:
        """Asks the drafters, and chooses what the target is to check."""

    def hear_pass(self, rows: int, context: int, seconds: float) -> None:
        """A target pass took this long."""

    def hear_step(self, candidates: Candidates, tokens: Sequence[int], seconds: float) -> None:
        """A whole step that began with these candidates committed these tokens."""
