"""What the drafters that run a network over a tree of paths have in common."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Generic, Protocol, TypeVar

from draftline.backends.model import BAND, CacheOwner, ModelInfo, Output, SequenceInput, States
from draftline.sampling.arrays import Array
from draftline.spec_decode.base import BaseDrafter, BaseSession
from draftline.spec_decode.drafters.vocabulary_subset import VocabularySubset, frequent_bands
from draftline.spec_decode.protocol import Path
from draftline.text.tokenizer import Tokenizer

PendingPass = tuple[SequenceInput, list[Path]]
"""A session's part in a pass, and the path that each row of its logits is for."""


class _Network(CacheOwner, Protocol):
    def forward(self, batch: Sequence[SequenceInput]) -> list[Output]: ...


Network = TypeVar("Network", bound=_Network)


class NetworkDrafter(BaseDrafter, Generic[Network]):
    batches = True
    max_backlog = 2**30

    def __init__(
        self, name: str, revision: str | None, model: Network, tokenizer: Tokenizer | None = None
    ) -> None:
        """With its `tokenizer`, it scores only part of a large vocabulary."""
        self.name, self.revision, self.model, self.info = name, revision, model, model.info
        self.frequent_bands = (
            frequent_bands(tokenizer, model.info.vocab_size) if tokenizer else None
        )

    def share_of(self, target: ModelInfo) -> tuple[float, float]:
        info, traffic = self.model.info, self.model.info.pass_bytes / target.pass_bytes
        if self.frequent_bands:
            scored = info.parameters + len(self.frequent_bands) * BAND * info.hidden_size
            traffic *= scored / (info.parameters + info.vocab_size * info.hidden_size)
        return traffic, info.parameters / target.parameters

    @property
    def kv_bytes(self) -> int:
        return self.model.kv_bytes if self.max_backlog else 0

    def prepare(self, queries: Sequence[tuple["NetworkSession", Sequence[Path]]]) -> None:
        while batch := [
            (session, *part) for session, paths in queries if (part := session.next_pass(paths))
        ]:
            inputs = [
                replace(seq, bands=session.subset.bands) if self.frequent_bands else seq
                for session, seq, _ in batch
            ]
            for (session, _, paths), output in zip(batch, self._forward(inputs), strict=True):
                session.observe_output(paths, output)

    def _forward(self, batch: Sequence[SequenceInput]) -> list[Output]:
        return self.model.forward(batch)


class NetworkSession(BaseSession):
    """It prefills only when asked to propose, so it costs nothing while unused."""

    def __init__(self, drafter: NetworkDrafter[Any], prompt: Sequence[int]) -> None:
        self._prepare = drafter.prepare
        self.subset = VocabularySubset(
            drafter.frequent_bands, drafter.model.info.vocab_size, prompt
        )
        self._slots: dict[Path, int] = {}  # among the cache's pending tokens
        self._logits: dict[Path, Array] = {}
        self.states: dict[Path, States] = {}
        """The hidden layer that its passes give, if they give one."""

    def propose(self, paths: Sequence[Path]) -> list[Array]:
        """Logits, or nothing for a path that runs past the end of the context."""
        self._prepare([(self, paths)])
        return [self._logits.get(path, ()) for path in paths]

    def observe(self, tokens: Sequence[int]) -> None:
        self._slots, self._logits, self.states = {}, {}, {}
        self.subset.observe(tokens)

    @abstractmethod
    def next_pass(self, paths: Sequence[Path]) -> PendingPass | None:
        """The next tokens that `paths` need computed, which it notes in `_slots`."""

    def observe_output(self, paths: Sequence[Path], output: Output) -> None:
        if len(output.logits):
            self._logits.update(zip(paths, output.logits, strict=True))
        if len(output.hidden):
            self.states.update(zip(paths, output.hidden[0], strict=True))

    def _uncomputed(self, paths: Iterable[Path], max_depth: int) -> list[Path]:
        """What has no slot yet on the way to `paths`, parents first."""
        prefixes = (
            path[:depth] for path in paths for depth in range(1, min(len(path), max_depth) + 1)
        )
        return [path for path in dict.fromkeys(prefixes) if path not in self._slots]

    def _next_level(self, paths: Iterable[Path]) -> list[Path]:
        """Where a token needs its parent's state, a pass takes one level of the tree."""
        return [path for path in self._uncomputed(paths, 2**30) if path[:-1] in self.states]

    def _assign_slots(self, paths: Sequence[Path], first: int) -> tuple[list[int], list[int]]:
        """From `first` on. Returns the paths' last tokens, and their parents' slots."""
        self._slots.update((path, slot) for slot, path in enumerate(paths, first))
        return [path[-1] for path in paths], [self._slots[path[:-1]] for path in paths]
