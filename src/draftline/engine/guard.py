"""Stands between the engine and a drafter, so that no failure or nonsense gets past."""

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from draftline.drafters.protocol import DraftContext, Drafter, DraftSession, Path, Pick
from draftline.errors import one_line
from draftline.notices import log

Checked = list[Pick] | NDArray[np.float32]
"""Picks within the vocabulary, or logits of its length whose largest is finite."""

_LOGIT_LIMIT = 1e20  # leaves the logit rules room in a float32


def name_of(drafter: Drafter) -> str:
    return str(getattr(drafter, "name", type(drafter).__name__))


class GuardedSession:
    """After a failure the request goes on without this drafter."""

    def __init__(self, drafter: Drafter, context: DraftContext) -> None:
        self.name, self._vocab_size = name_of(drafter), context.vocab_size
        self._session: DraftSession | None = None
        with self._guard():
            self._session = drafter.start(context)

    def propose(self, paths: Sequence[Path]) -> list[Checked]:
        if self._session is not None:
            with self._guard():
                proposals = self._session.propose(tuple(paths))
                if len(proposals) != len(paths):
                    raise ValueError(f"{len(proposals)} proposals came for {len(paths)} paths")
                return [self._check(proposal) for proposal in proposals]
        return [[] for _ in paths]

    def commit(self, tokens: Sequence[int]) -> None:
        if self._session is not None:
            with self._guard():
                self._session.commit(tuple(tokens))

    def close(self) -> None:
        with self._guard():
            if close := getattr(self._session, "close", None):
                close()
        self._session = None

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._session = None
            cause = f"{type(error).__name__}: {one_line(error)}"
            log.warning("the drafter %s failed (%s); going on without it", self.name, cause)

    def _check(self, proposal: object) -> Checked:
        if isinstance(proposal, list | tuple):
            picks = [Pick(operator.index(token), float(chance)) for token, chance in proposal]
            return [
                Pick(token, min(chance, 1))
                for token, chance in picks
                if 0 <= token < self._vocab_size and chance > 0
            ]
        logits = np.asarray(proposal, np.float32)
        if logits.ndim != 1:
            raise ValueError("a proposal must be a list of picks or one row of logits")
        if len(logits) < self._vocab_size:
            logits = np.pad(logits, (0, self._vocab_size - len(logits)), constant_values=-math.inf)
        logits = logits[: self._vocab_size]
        return logits if abs(logits.max()) < _LOGIT_LIMIT else []
