"""What the drafters that run a network over a tree of paths have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, Generic, Protocol, TypeVar

from draftline.backends.model import (
    BAND,
    CacheOwner,
    Model,
    ModelInfo,
    Output,
    SequenceInput,
    States,
)
from draftline.sampling.logits import Array, draft_rows
from draftline.spec_decode.base import BaseDrafter, BaseSession, Cost, Nodes, SessionContext
from draftline.spec_decode.drafters.vocabulary_subset import VocabularySubset, frequent_bands
from draftline.text.tokenizer import Tokenizer

PendingPass = tuple[SequenceInput, Nodes]
"""A session's part in a pass, and the node that each row of its logits is for."""


class _Network(CacheOwner, Protocol):
    def forward(self, batch: Sequence[SequenceInput]) -> list[Output]: ...


Network = TypeVar("Network", bound=_Network)


class NetworkDrafter(BaseDrafter, Generic[Network]):
    max_backlog = 2**30

    def __init__(
        self, name: str, revision: str | None, model: Network, tokenizer: Tokenizer | None = None
    ) -> None:
        """With its `tokenizer`, it scores only part of a large vocabulary."""
        self.name, self.revision, self.model, self.info = name, revision, model, model.info
        self.frequent_bands = (
            frequent_bands(tokenizer, model.info.vocab_size) if tokenizer else None
        )

    def cost(self, target: ModelInfo) -> Cost:
        info, traffic = self.model.info, self.model.info.pass_bytes / target.pass_bytes
        if self.frequent_bands:
            scored = info.parameters + len(self.frequent_bands) * BAND * info.hidden_size
            traffic *= scored / (info.parameters + info.vocab_size * info.hidden_size)
        return Cost(traffic, info.parameters / target.parameters, is_shared=True)

    @property
    def kv_bytes(self) -> int:
        return self.model.kv_bytes if self.max_backlog else 0

    def propose_for(self, queries: Sequence[tuple["NetworkSession", Nodes]]) -> None:
        while queries:
            inputs, waiting = [], []
            for session, nodes in queries:
                if part := session.next_pass(nodes):
                    inputs.append(part[0])
                    waiting.append((session, nodes, part[1]))
            queries, outputs = [], self._forward(inputs) if inputs else ()
            for (session, nodes, computed), output in zip(waiting, outputs, strict=True):
                session.take(computed, output)
                if session.is_stepwise:
                    queries.append((session, nodes))

    def for_replay(self, wrap: Callable[[Model], Model]) -> BaseDrafter:
        if self.max_backlog:  # it has a cache of its own
            return self
        drafter = copy(self)
        drafter.model = wrap(self.model)  # type: ignore[arg-type, assignment]
        return drafter

    def _forward(self, batch: Sequence[SequenceInput]) -> list[Output]:
        return self.model.forward(batch)


class NetworkSession(BaseSession, ABC):
    """It prefills only when asked to propose, so it costs nothing while unused."""

    is_stepwise = False
    """Whether a token needs its parent's state, so that a pass takes one level of the tree."""

    def __init__(self, drafter: NetworkDrafter[Any], context: SessionContext) -> None:
        super().__init__(context)
        self.subset = VocabularySubset(
            drafter.frequent_bands, drafter.model.info.vocab_size, context.prompt
        )
        self.states: dict[int, States] = {}
        """By node, the hidden layer that its passes give, if they give one."""

    def observe(self, tokens: Sequence[int], logits: Array | None) -> None:
        self.subset.observe(tokens)

    @abstractmethod
    def next_pass(self, nodes: Nodes) -> PendingPass | None:
        """Places in the tree the next tokens that `nodes` need computed, and returns their pass."""

    def take(self, nodes: Nodes, output: Output) -> None:
        """Receives the output of that pass."""
        if len(output.hidden):
            self.states.update(zip(nodes, output.hidden[0], strict=True))
        if len(output.logits):
            self._sampler.propose(self._tree, self._source, nodes, draft_rows(output.rows))
