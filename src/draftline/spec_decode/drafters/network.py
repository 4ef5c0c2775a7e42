"""What the drafters that run a network over a tree of paths have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from draftline.backends.model import CacheOwner, Output, SequenceInput
from draftline.sampling.arrays import Array, library_of, to_device_of
from draftline.spec_decode.protocol import DraftContext, DraftSession, Path

_RULED_OUT = -1e9

Planned = tuple[SequenceInput, list[Path]]
"""Rows to read, and the path that each wanted one is for."""


@dataclass(eq=False)
class NetworkDrafter(ABC):
    """The planner prices it from its size before it has run."""

    name: str
    revision: str | None
    model: CacheOwner

    max_backlog = 2**30
    """The most tokens that it reads at once, and so adds to its own cache; 0 if it has none."""

    @abstractmethod
    def start(self, context: DraftContext) -> DraftSession: ...


class NetworkSession(ABC):
    """It reads only when asked to propose, so it costs nothing while unused."""

    def __init__(self) -> None:
        self._rows: dict[Path, int] = {}  # among the cache's pending ones
        self._logits: dict[Path, Array] = {}

    def propose(self, paths: Sequence[Path]) -> list[Array]:
        """Logits, or nothing for a path that runs past the end of the context."""
        self.read_together([(self, paths)])
        return [self._logits.get(path, ()) for path in paths]

    @abstractmethod
    def commit(self, tokens: Sequence[int]) -> None: ...

    @staticmethod
    def read_together(asks: Sequence[tuple["NetworkSession", Sequence[Path]]]) -> None:
        """Shared passes for several sessions of a drafter, after which `propose` needs none."""
        while planned := [(it, *plan) for it, paths in asks if (plan := it._plan(paths))]:
            outputs = planned[0][0]._run([rows for _, rows, _ in planned])
            for (session, _, paths), output in zip(planned, outputs, strict=True):
                session._hear(paths, output)

    @abstractmethod
    def _plan(self, paths: Sequence[Path]) -> Planned | None:
        """The next rows that `paths` need, which it notes in `_rows`."""

    @abstractmethod
    def _run(self, batch: Sequence[SequenceInput]) -> list[Output]: ...

    def _hear(self, paths: Sequence[Path], output: Output) -> None:
        self._logits.update(zip(paths, output.logits, strict=True))

    def _missing(self, paths: Iterable[Path], deepest: int) -> list[Path]:
        """What has no row yet on the way to `paths`, parents first."""
        steps = (it[:depth] for it in paths for depth in range(1, min(len(it), deepest) + 1))
        return [it for it in dict.fromkeys(steps) if it not in self._rows]

    def _place(self, paths: Sequence[Path], first: int) -> tuple[list[int], list[int]]:
        """Gives them rows from `first` on. Returns their tokens and parents."""
        self._rows.update((path, row) for row, path in enumerate(paths, first))
        return [it[-1] for it in paths], [self._rows[it[:-1]] for it in paths]


def widened(logits: Array, vocabulary: NDArray[np.int64] | None, size: int) -> Array:
    """Rows of logits over a head's reduced vocabulary, spread out over the target's."""
    if vocabulary is None:
        return logits
    xp = library_of(logits)
    wide = xp.full((len(logits), size), _RULED_OUT, dtype=xp.float32, device=logits.device)
    places = to_device_of(logits, vocabulary)
    for row, values in zip(wide, logits, strict=True):
        row[places] = values
    return wide
