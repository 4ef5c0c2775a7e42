"""The seam between the engine and whatever computes logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from draftline.sampling.arrays import Array

COMMITTED = -1
"""The parent of a row that directly follows a cache's committed rows."""

States = NDArray[np.float32]


class Cache(Protocol):
    """One sequence's keys and values: a committed run of rows, then a tree of pending ones.

    Pending rows are numbered from 0 in the order they were added, across passes.
    """

    @property
    def length(self) -> int:
        """How many rows are committed."""

    @property
    def pending(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    def fork(self, length: int) -> "Cache":
        """A cache of the first `length` committed rows, or of none if the model cannot rewind.
        The two share memory where they can, and neither is changed by what the other does."""

    def keep(self, path: Sequence[int]) -> None:
        """Commits one path of pending rows, parent first, and drops all other pending rows."""

    def truncate(self, length: int) -> None:
        """Drops everything after the first `length` committed rows, or all of them if the model
        cannot rewind."""


@dataclass(frozen=True, slots=True)
class SequenceInput:
    """New rows for one sequence."""

    cache: Cache
    tokens: Sequence[int]
    parents: Sequence[int]
    """For each token an earlier pending row, which may be one of these, or COMMITTED."""
    logits_indices: Sequence[int]
    """The indices into `tokens` that need logits, in rising order."""
    inputs: States | None = None
    """For an EAGLE head: [tokens, hidden size] states to start from."""

    @classmethod
    def chain(cls, cache: Cache, tokens: Sequence[int], logits_indices: Sequence[int] = ()) -> Self:
        """Rows that follow one another, for a cache with nothing pending."""
        return cls(cache, tokens, range(COMMITTED, len(tokens) - 1), logits_indices)


@dataclass(frozen=True, slots=True)
class Output:
    logits: Array  # [wanted rows, vocabulary] float32; on a GPU, perhaps not yet computed
    hidden: States  # [hidden layers asked for, rows, hidden size]


@dataclass(frozen=True, slots=True)
class ModelInfo:
    vocab_size: int
    context_length: int
    layers: int
    hidden_size: int
    pass_bytes: int
    """The weights that one pass reads."""
    parameters: int
    """The weights that each row is multiplied by, the output matrix aside."""
    own_bytes: int = 0
    """The weights that it holds and shares with no other model."""
    kv_bytes_per_token: int = 0
    """Of a cache, for each row."""
    page_size: int = 1
    """A cache grows by this many rows at a time."""
    free_tokens: float = 5
    """About how many rows a pass takes before arithmetic, and not memory, sets its cost."""
    prefill_chunk: int = 96
    """Rows of a prompt to read in one pass. More are no faster, and would keep Ctrl-C waiting."""
    supports_trees: bool = True
    """If not, each branch of a tree costs a pass of its own."""
    supports_rollback: bool = True
    """If not, dropping any row costs reading the whole text again."""


class CacheOwner(Protocol):
    @property
    def info(self) -> ModelInfo: ...

    @property
    def kv_bytes(self) -> int:
        """What all of its caches hold, with what they share counted once."""

    def new_cache(self) -> Cache: ...


class Model(CacheOwner, Protocol):
    def free_memory(self) -> int:
        """Where its caches live."""

    def without(self, blocks: Sequence[int], *, briefly: bool = False) -> "Model":
        """The same weights and caches, less some blocks: 2i is layer i's attention and 2i + 1 its
        MLP. Rows that it leaves pending must not be kept. One that is used `briefly` sets
        nothing up for later passes."""

    def forward(
        self, batch: Sequence[SequenceInput], hidden_layers: Sequence[int] = ()
    ) -> list[Output]:
        """Runs one pass, and leaves the rows pending in their caches.

        Hidden layer i is the input of layer i; `info.layers` is the output of the final norm.
        """


def prefill(
    cache: Cache, model: Model, tokens: Sequence[int], hidden_layers: Sequence[int] = ()
) -> States:
    """Commits `tokens` to a cache with nothing pending. Returns their hidden states."""
    states = np.empty((len(hidden_layers), len(tokens), model.info.hidden_size), np.float32)
    for first in range(0, len(tokens), model.info.prefill_chunk):
        chunk = tokens[first : first + model.info.prefill_chunk]
        (output,) = model.forward([SequenceInput.chain(cache, chunk)], hidden_layers)
        cache.keep(range(len(chunk)))
        if hidden_layers:
            states[:, first : first + len(chunk)] = output.hidden
    return states


class EagleModel(CacheOwner, Protocol):
    def merge(self, features: States) -> States:
        """Inputs for rows, from the target's states for them joined end to end."""

    def step(self, batch: Sequence[SequenceInput]) -> list[Output]:
        """One pass. The one hidden layer holds, for each wanted row, its children's input."""


class MedusaModel(Protocol):
    @property
    def heads(self) -> int: ...

    @property
    def info(self) -> ModelInfo:
        """A pass is all of the heads."""

    def logits(self, state: States, head: int) -> Array: ...
