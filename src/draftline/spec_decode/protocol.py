"""The public drafter protocol. A drafter proposes, and observes what was committed.

It cannot change the output.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class Pick(NamedTuple):
    """A guess at the next token."""

    token: int
    confidence: float = 0.5
    """The probability that it is right, from 0 to 1. The planner corrects it as it runs."""


Path = tuple[int, ...]
"""Drafted tokens that would follow the committed ones."""

Proposal = Sequence[Pick] | NDArray[np.floating]
"""For the token after one path: any number of alternative picks, or one row of logits."""


class DraftTokenizer(Protocol):
    """The target's tokenizer."""

    def encode(self, text: str) -> list[int]:
        """Returns the token ids, with no special tokens added."""

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str: ...


@dataclass(frozen=True, kw_only=True)
class DraftContext:
    """What a drafter is told about a request."""

    prompt: tuple[int, ...]
    prediction: tuple[int, ...]
    """The tokens that the user expects, if any."""
    vocab_size: int
    tokenizer: DraftTokenizer
    hidden_states: Callable[[int], NDArray[np.float32]]
    """Given one of the drafter's `hidden_layers`, the target's states there as they now stand:
    one read-only row for each token of the prompt and the answer but the last."""
    cache_salt: str = ""
    """A drafter that keeps anything between requests must keep those with different salts apart."""


class DraftSession(Protocol):
    """A drafter's state for one request. These are optional:

    - `close()` is called when the request ends.
    - `backlog` is how many tokens it must prefill before it can next propose. The planner then
      spreads that cost over the rest of the answer.
    """

    def propose(self, paths: Sequence[Path]) -> Sequence[Proposal]:
        """One proposal for each path. The empty path asks for the very next token.

        It is called any number of times between commits, and paths may hold other drafters' tokens.
        """

    def commit(self, tokens: Sequence[int]) -> None:
        """Receives the tokens that were generated. Later paths follow them."""


class Drafter(Protocol):
    """These are optional:

    - `name` labels its tokens and its failures.
    - `hidden_layers` lists the target's layers whose input it needs; -1 is the final hidden state.
    - `clear_cache()` is called by `LLM.clear_cache`, and before each run of a benchmark.
    """

    def start(self, context: DraftContext) -> DraftSession:
        """Called once for each request, after its first token."""
