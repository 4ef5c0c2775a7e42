"""What the drafters that run a network over a tree of paths have in common."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from draftline.backends.model import CacheOwner, ModelInfo, Output, SequenceInput
from draftline.sampling.arrays import Array, library_of, to_device_of
from draftline.spec_decode.base import BaseDrafter, BaseSession
from draftline.spec_decode.protocol import Path

_MASKED_LOGIT = -1e9

PendingPass = tuple[SequenceInput, list[Path]]
"""A session's part in a pass, and the path that each row of its logits is for."""


class _Network(CacheOwner, Protocol):
    def forward(self, batch: Sequence[SequenceInput]) -> list[Output]: ...


Network = TypeVar("Network", bound=_Network)


class NetworkDrafter(BaseDrafter, Generic[Network]):
    batches = True
    max_backlog = 2**30

    def __init__(self, name: str, revision: str | None, model: Network) -> None:
        self.name, self.revision, self.model, self.info = name, revision, model, model.info

    def share_of(self, target: ModelInfo) -> tuple[float, float]:
        info = self.model.info
        return info.pass_bytes / target.pass_bytes, info.parameters / target.parameters

    @property
    def kv_bytes(self) -> int:
        return self.model.kv_bytes if self.max_backlog else 0

    def prepare(self, queries: Sequence[tuple["NetworkSession", Sequence[Path]]]) -> None:
        while batch := [
            (session, *part) for session, paths in queries if (part := session.next_pass(paths))
        ]:
            outputs = self.model.forward([seq for _, seq, _ in batch])
            for (session, _, paths), output in zip(batch, outputs, strict=True):
                session.observe_output(paths, output)


class NetworkSession(BaseSession):
    """It prefills only when asked to propose, so it costs nothing while unused."""

    def __init__(self, drafter: BaseDrafter) -> None:
        self._prepare = drafter.prepare
        self._slots: dict[Path, int] = {}  # among the cache's pending tokens
        self._logits: dict[Path, Array] = {}

    def propose(self, paths: Sequence[Path]) -> list[Array]:
        """Logits, or nothing for a path that runs past the end of the context."""
        self._prepare([(self, paths)])
        return [self._logits.get(path, ()) for path in paths]

    @abstractmethod
    def next_pass(self, paths: Sequence[Path]) -> PendingPass | None:
        """The next tokens that `paths` need computed, which it notes in `_slots`."""

    def observe_output(self, paths: Sequence[Path], output: Output) -> None:
        self._logits.update(zip(paths, output.logits, strict=True))

    def _uncomputed(self, paths: Iterable[Path], max_depth: int) -> list[Path]:
        """What has no slot yet on the way to `paths`, parents first."""
        prefixes = (
            path[:depth] for path in paths for depth in range(1, min(len(path), max_depth) + 1)
        )
        return [path for path in dict.fromkeys(prefixes) if path not in self._slots]

    def _assign_slots(self, paths: Sequence[Path], first: int) -> tuple[list[int], list[int]]:
        """From `first` on. Returns the paths' last tokens, and their parents' slots."""
        self._slots.update((path, slot) for slot, path in enumerate(paths, first))
        return [path[-1] for path in paths], [self._slots[path[:-1]] for path in paths]


def to_full_vocabulary(logits: Array, vocabulary: NDArray[np.int64] | None, size: int) -> Array:
    """Scatters rows of logits over a head's reduced vocabulary into the target's."""
    if vocabulary is None:
        return logits
    xp = library_of(logits)
    full = xp.full((len(logits), size), _MASKED_LOGIT, dtype=xp.float32, device=logits.device)
    token_ids = to_device_of(logits, vocabulary)
    for row, values in zip(full, logits, strict=True):
        row[token_ids] = values
    return full
