"""The base of every drafter inside the engine. Its defaults describe one that is free to run.

A user's two-method drafter is wrapped in one by `drafters/user.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from draftline._loops import DraftTree
from draftline.backends.cache.prefix_cache import PrefixCache, Requester
from draftline.backends.model import Cache, HeadModel, Model, ModelInfo, States
from draftline.errors import UsageError
from draftline.sampling.logits import Array, Picks
from draftline.sampling.sampler import Sampler
from draftline.text.chat import Message

ROOT = 0
"""The node of the last committed token."""

Nodes = Sequence[int]


class HiddenStates(Protocol):
    def __call__(self, layer: int, start: int = 0, stop: int | None = None, /) -> States:
        """Returns the target's states at one layer, from `start` to `stop` as in a slice."""


@dataclass(frozen=True, kw_only=True)
class SessionContext:
    prompt: tuple[int, ...]
    vocab_size: int
    hidden_states: HiddenStates
    target_cache: Cache
    """A drafter may add pending tokens to it, which the engine drops before the target's pass."""
    sampler: Sampler
    tree: DraftTree
    source: int = 0
    """The drafter's number in that tree."""
    prediction: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32))
    cache_salt: str = ""
    messages: Sequence[Message] = ()
    """The conversation that the prompt was rendered from, if the prompt holds no more."""
    prefixes: PrefixCache = field(default_factory=PrefixCache)
    """A drafter that has a cache restores it from here, and puts it back when it closes."""
    requester: Requester = field(default_factory=Requester)


class Cost(NamedTuple):
    """What the planner assumes of a call to a drafter, until it has timed one."""

    traffic: float = 0
    """The weights that it reads, as a share of those that the target does."""
    arithmetic: float = 0
    """The same for the weights that each token of its backlog is multiplied by."""
    depth: int = 1
    """The positions that it drafts."""
    is_shared: bool = False
    """Whether it serves many requests at about the cost of one."""


class BaseSession:
    """A drafter's state for one request."""

    def __init__(self, context: SessionContext) -> None:
        self._tree, self._source, self._sampler = context.tree, context.source, context.sampler

    @property
    def backlog(self) -> int:
        """The tokens that it must prefill before it can next propose."""
        return 0

    def propose(self, nodes: Nodes) -> None:
        """Adds guesses under these nodes of the tree: picks with `tree.propose`, or logits with
        `sampler.propose`. If that costs little more, it may go on along `tree.frontier`."""

    def observe(self, tokens: Sequence[int], logits: Array | None) -> None:
        """Receives a step's verified tokens, while the tree is still that step's. `logits` are the
        target's at each node that it checked, and None for tokens from before the session."""
        return

    def close(self) -> None:
        """The request has ended, or been preempted."""
        return

    def _expand(self, nodes: Nodes, picks_after: Callable[[tuple[int, ...]], Picks]) -> None:
        """Proposes at these nodes, and then at the frontier until none is left."""
        tree, source = self._tree, self._source
        while nodes:
            for node in nodes:
                tree.propose(source, node, picks_after(tree.path(node)))
            nodes = tree.frontier(source)

    def _expand_by_depth(
        self, nodes: Nodes, depths: int, propose_at: Callable[[int], None]
    ) -> None:
        """The same for a drafter whose one pass serves every node of the first `depths` levels."""
        tree, source = self._tree, self._source
        while nodes:
            for node in nodes:
                if tree.depth(node) < depths:
                    propose_at(node)
            tree.settle(source, nodes)
            nodes = tree.frontier(source)
        tree.retire(source)


class BaseDrafter(ABC):
    name: str
    revision: str | None = None
    hidden_layers: Sequence[int] = ()
    """The target's layers whose input it needs; -1 is the final hidden state."""
    reads_all_states = True
    """If not, it reads only the newest token's, and the others are not kept."""
    info: ModelInfo | None = None
    """The size of its network, if it has one."""
    failure: str | None = None
    """The traceback of its latest failure. Requests go on without it, but a measurement stops."""

    @abstractmethod
    def start(self, context: SessionContext) -> BaseSession:
        """Called after a request's first token, and again after a preemption."""

    def cost(self, target: ModelInfo) -> Cost:
        return Cost()

    def propose_for(self, queries: Sequence[tuple[Any, Nodes]]) -> None:
        """Makes one call, for one of its sessions or, if the cost `is_shared`, for several."""
        for session, nodes in queries:
            session.propose(nodes)

    max_backlog = 0
    """The most tokens that it prefills into a KV cache of its own at once; 0 if it has none."""
    stored_model: HeadModel | None = None
    """The head whose caches it keeps on disk, if prefixes are kept there."""

    @property
    def kv_bytes(self) -> int:
        """What its own caches hold now."""
        return 0

    def kv_bytes_for(self, tokens: int) -> int:
        return self.info.kv_bytes_for(tokens) if self.info and self.max_backlog else 0

    def clear_cache(self) -> None:
        """Forgets whatever would flatter a measurement. The engine drops its prefixes."""
        return

    def for_replay(self, wrap: Callable[[Model], Model]) -> "BaseDrafter":
        """Returns the drafter to replay, with any model that uses the target's cache wrapped."""
        return self


def hidden_layers_of(drafters: Sequence[BaseDrafter], target: ModelInfo) -> dict[int, int]:
    """Each layer as a drafter names it, and as the model does."""
    states, layers = range(target.layers + 1), dict[int, int]()
    for drafter in drafters:
        try:
            layers |= {layer: states[layer] for layer in drafter.hidden_layers}
        except (IndexError, TypeError):
            raise UsageError(
                f"hidden_layers of the drafter {drafter.name} must list layers of the target, "
                f"from 0 to {target.layers}, or from the end as -1"
            ) from None
    return layers
