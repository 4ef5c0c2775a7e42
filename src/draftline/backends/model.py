"""The seam between the engine and whatever computes logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from draftline.sampling.logits import Array

COMMITTED = -1
"""The parent of a token that directly follows a cache's committed tokens."""

BAND = 32
"""A model that scores only part of its vocabulary takes this many neighbouring tokens at a time."""
MASKED_LOGIT = -1e9
"""Of a token that is not scored."""

States = NDArray[np.float32]


class Cache(Protocol):
    """One sequence's state in every layer: a committed run of tokens, then a tree of pending ones.

    Pending tokens are numbered from 0 in the order they were added, across passes.
    """

    @property
    def length(self) -> int:
        """How many tokens are committed."""

    @property
    def pending(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    def fork(self, length: int) -> "Cache":
        """A cache of the first `restorable(length)` committed tokens. The two share memory where
        they can, and neither is changed by what the other does."""

    def restorable(self, length: int) -> int:
        """Returns `length` if it can go back there, or else 0. A window or a recurrent state can go
        back little further than the last path that was kept, and with no rollback, nowhere."""

    def keep(self, path: Sequence[int]) -> None:
        """Commits one path of pending tokens, parent first, and drops all other pending tokens."""

    def truncate(self, length: int) -> None:
        """Drops everything after the first `restorable(length)` committed tokens."""


class SequenceInput(NamedTuple):
    """New tokens for one sequence."""

    cache: Cache
    tokens: Sequence[int]
    parents: Sequence[int]
    """For each token an earlier pending token, which may be one of these, or COMMITTED."""
    logits_indices: Sequence[int]
    """The indices into `tokens` that need logits, in rising order."""
    hidden_states: States | None = None
    """For a head, a state for each token to start from. For a block drafter, one for each of the
    first tokens, which are context."""
    from_target: bool = False
    """Whether those are the target's, joined end to end, and not the head's own."""
    bands: NDArray[np.int32] | None = None
    """If given, the model may leave tokens outside these BANDs unscored."""

    @classmethod
    def chain(cls, cache: Cache, tokens: Sequence[int], logits_indices: Sequence[int] = ()) -> Self:
        """Tokens that follow one another, for a cache with nothing pending."""
        return cls(cache, tokens, range(COMMITTED, len(tokens) - 1), logits_indices)


class Output(NamedTuple):
    logits: Array  # [logits indices, vocabulary] float32; on a GPU, perhaps not yet computed
    hidden: States  # [hidden layers asked for, tokens, hidden size]
    peaks: NDArray[np.float32] | None = None
    """The maximum of each BAND of the logits, so that sampling need read few of them."""

    @property
    def rows(self) -> Array:
        """The logits as the sampler and the drafters take them."""
        return self.logits if self.peaks is None else (self.logits, self.peaks)


class Window(NamedTuple):
    """The layers of a cache that free their keys and values behind a sliding window."""

    most_tokens: int
    """The most that they hold at once."""
    bytes_per_token: int


@dataclass(frozen=True, slots=True)
class ModelInfo:
    vocab_size: int
    context_length: int
    layers: int
    hidden_size: int
    pass_bytes: int
    """The weights that a pass of one token reads."""
    parameters: int
    """The weights that each token is multiplied by, the output matrix aside."""
    own_bytes: int = 0
    """The weights that it holds and shares with no other model."""
    kv_bytes_per_token: int = 0
    """In the layers that keep the keys and values of every token."""
    windows: tuple[Window, ...] = ()
    state_bytes: int = 0
    """What a sequence holds for recurrent layers, whatever its length."""
    expert_bytes: int = 0
    """The weights of all experts."""
    expert_density: float = 1
    """The share of them that one token uses."""
    page_size: int = 1
    """A cache grows by this many tokens at a time."""
    free_tokens: float = 5
    """About how many tokens a pass takes before arithmetic, and not memory, sets its cost."""
    prefill_chunk: int = 96
    """Prompt tokens to prefill in one pass. More are no faster, and would keep Ctrl-C waiting."""
    supports_trees: bool = True
    """If not, each branch of a tree costs a pass of its own."""
    supports_rollback: bool = True
    """If not, dropping any token costs a prefill of the whole text."""
    batch_invariant: bool = False
    """Whether a token's logits are the same bits whatever else is in its pass."""

    @property
    def needs_snapshots(self) -> bool:
        """Whether a prefix can be reused only where a fork of its cache was kept."""
        return bool(self.windows or self.state_bytes)

    def kv_bytes_for(self, tokens: int) -> int:
        total = self._slots(tokens) * self.kv_bytes_per_token + self.state_bytes
        for window in self.windows:
            total += self._slots(min(tokens, window.most_tokens)) * window.bytes_per_token
        return total

    def _slots(self, tokens: int) -> int:
        return -(-tokens // self.page_size) * self.page_size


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
        """The same weights and caches, less some blocks: 2i is layer i's mixer and 2i + 1 its
        feed-forward block. Tokens that it leaves pending must not be kept. One that is used
        `briefly` sets nothing up for later passes."""

    def forward(
        self, batch: Sequence[SequenceInput], hidden_layers: Sequence[int] = ()
    ) -> list[Output]:
        """Runs one pass, and leaves the tokens pending in their caches.

        Hidden layer i is the input of layer i; `info.layers` is the output of the final norm.
        There are none after a block that is left out.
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


class HeadModel(CacheOwner, Protocol):
    def forward(self, batch: Sequence[SequenceInput]) -> list[Output]:
        """Logits are over the target's vocabulary. The one hidden layer holds, for each token with
        logits, the state for its children. A head that reads its target's cache is given that, and
        adds nothing to it."""


class MedusaModel(Protocol):
    @property
    def heads(self) -> int: ...

    @property
    def info(self) -> ModelInfo:
        """A pass is all of the heads."""

    def logits(self, state: States, head: int, bands: NDArray[np.int32] | None) -> Array:
        """Over the target's vocabulary. `bands` is as in SequenceInput."""
