"""What a drafter is. It proposes, and hears what was committed; it cannot change the output."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class Pick(NamedTuple):
    """A guess at the next token."""

    token: int
    confidence: float = 0.5
    """The chance that it is right, from 0 to 1."""


Path = tuple[int, ...]
"""Drafted tokens that would follow the committed ones."""

Proposal = Sequence[Pick] | NDArray[np.floating]
"""For the token after one path: any number of alternative picks, or one row of logits."""


@dataclass(frozen=True)
class DraftContext:
    """What a drafter is told about a request."""

    prompt: tuple[int, ...]
    vocab_size: int


class DraftSession(Protocol):
    """A drafter's state for one request. Any `close()` method is called at the end."""

    def propose(self, paths: Sequence[Path]) -> Sequence[Proposal]:
        """One proposal for each path. The empty path asks for the very next token."""

    def commit(self, tokens: Sequence[int]) -> None:
        """Hears the tokens that were generated. Later paths follow them."""


class Drafter(Protocol):
    def start(self, context: DraftContext) -> DraftSession:
        """Called once for each request, when its prompt has been read."""
