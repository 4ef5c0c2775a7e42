"""The base of every drafter inside the engine. Its defaults describe one that is free to run.

A user's two-method drafter is wrapped in one by `drafters/user.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from draftline.backends.model import Cache, Model, ModelInfo, States
from draftline.backends.prefix_cache import NO_HISTORY, History, PrefixCache
from draftline.sampling.arrays import Array
from draftline.spec_decode.protocol import DraftContext, Path, Proposal
from draftline.text.chat import Message


@dataclass(frozen=True, kw_only=True)
class EngineContext(DraftContext):
    target_cache: Cache
    """A drafter may add pending tokens to it, which the target's pass resumes or drops."""
    messages: Sequence[Message] = ()
    """The conversation that the prompt was rendered from, if the prompt holds no more."""
    history: History = NO_HISTORY


@dataclass(frozen=True)
class EarlyStates:
    """The paths that a drafter has put through the target's first layers in this step."""

    layer: int
    """The first that they have not been through."""
    pending_indices: Mapping[Path, int]
    """In the target's cache."""
    states: Mapping[Path, States]


class BaseSession(ABC):
    """A drafter's state for one request."""

    @property
    def backlog(self) -> int:
        """Tokens that it must prefill before it can next propose."""
        return 0

    @property
    def early_states(self) -> EarlyStates | None:
        """Work that the target's pass need not do again."""
        return None

    @abstractmethod
    def propose(self, paths: Sequence[Path]) -> Sequence[Proposal]:
        """As in `DraftSession.propose`."""

    def observe_logits(self, paths: Sequence[Path], logits: Array) -> None:
        """If the drafter `learns`: the target's raw logits after each path that a step checked,
        accepted or not. It comes before `observe`, and is left out when it takes too long."""
        return

    def observe(self, tokens: Sequence[int]) -> None:
        """The verified tokens of a step. Later paths follow them."""
        return

    def close(self) -> None:
        """The request has ended, or been preempted."""
        return


class BaseDrafter(ABC):
    name: str
    revision: str | None = None
    hidden_layers: Sequence[int] = ()
    """The target's layers whose input it needs; -1 is the final hidden state."""
    info: ModelInfo | None = None
    """The size of its network, if it has one."""
    cross_tokenizer = False
    learns = False
    """Whether its sessions take the target's logits."""
    credited_first = False
    """Whether it gets the credit for every token that it proposed, even if another was surer."""
    failure: str | None = None
    """The traceback of its latest failure. Requests go on without it, but a measurement stops."""

    @abstractmethod
    def start(self, context: EngineContext) -> BaseSession:
        """Called after a request's first token, and again after a preemption."""

    # Cost

    block_size = 0
    """If not 0, a step's first call drafts this many positions, and its later calls are free."""

    def share_of(self, target: ModelInfo) -> tuple[float, float]:
        """Its memory traffic and its arithmetic, as shares of the target's. The planner goes by
        these until it has timed the drafter."""
        return 0, 0

    # Memory

    max_backlog = 0
    """The most tokens that it prefills into a KV cache of its own at once; 0 if it has none."""
    prefix_cache: PrefixCache[Any] | None = None

    @property
    def kv_bytes(self) -> int:
        """What its own caches hold now."""
        return 0

    def kv_bytes_for(self, tokens: int) -> int:
        return self.info.kv_bytes_for(tokens) if self.info and self.max_backlog else 0

    def clear_cache(self) -> None:
        if self.prefix_cache:
            self.prefix_cache.entries.clear()

    # Batching

    batches = False
    """Whether `prepare` serves many requests at about the cost of one."""

    def prepare(self, queries: Sequence[tuple[Any, Sequence[Path]]]) -> None:
        """Does the work of `propose` for several of its sessions together."""
        return

    # Replay

    def for_replay(self, wrap: Callable[[Model], Model]) -> "BaseDrafter":
        """Itself for a replay, where any model that runs on the target's cache must be wrapped."""
        return self
