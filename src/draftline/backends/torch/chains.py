"""The Model protocol for transformers models that must have their own cache, one text at a time.

That cache holds one branch. Any other is computed again from where the two part, or from the
start if the model has no rollback. transformers can roll a recurrent state back only by the last
few tokens, for which it was asked to keep one each.
"""

from collections.abc import Sequence
from copy import copy, deepcopy
from itertools import chain
from typing import Any, NoReturn
from weakref import WeakSet

import torch
from transformers.cache_utils import DynamicCache

from draftline.backends.cache.hashed_text import shared_length
from draftline.backends.model import COMMITTED, ModelInfo, Output, SequenceInput
from draftline.backends.torch.network import Computed, Network
from draftline.backends.torch.slots import check_length, check_parents, check_path
from draftline.errors import ModelError

_KEPT_STATES = 16


def recurrent_bytes(past: Any) -> int:
    """What a model's own cache holds for recurrent layers, with all the states that are kept."""
    names = "conv_states", "recurrent_states"
    states = (getattr(layer, name, {}).values() for layer in past.layers for name in names)
    return (1 + _KEPT_STATES) * sum(state.nbytes for state in chain(*states) if state is not None)


class ChainCache:
    def __init__(self, model: "ChainModel") -> None:
        self._model = model
        self.committed: list[int] = []
        self.tokens: list[int] = []  # the pending ones
        self.parents: list[int] = []
        self.past: Any = None  # the model's own cache
        self.held: list[int] = []  # the text in it
        self.earliest = 0  # the shortest length that it can be rolled back to

    @property
    def length(self) -> int:
        return len(self.committed)

    @property
    def pending(self) -> int:
        return len(self.tokens)

    @property
    def nbytes(self) -> int:
        return self._model.info.kv_bytes_for(len(self.held))

    def fork(self, length: int) -> "ChainCache":
        other = self._model.new_cache()
        check_length(length, self.length)
        other.committed = self.committed[: self.restorable(length)]
        if other.committed and self.past is not None:
            other.held, other.earliest = self.held, self.earliest
            if self._model.info.state_bytes:
                with torch.inference_mode():
                    other.past = deepcopy(self.past)
            else:  # its layers replace their tensors and never write to them
                other.past = copy(self.past)
                other.past.layers = [copy(layer) for layer in self.past.layers]
        return other

    def restorable(self, length: int) -> int:
        return length if self._model.info.supports_rollback and length >= self.earliest else 0

    def path_to(self, node: int) -> list[int]:
        path = []
        while node != COMMITTED:
            path.append(node)
            node = self.parents[node]
        return path[::-1]

    def keep(self, path: Sequence[int]) -> None:
        check_path(path, self.parents)
        self.committed += [self.tokens[node] for node in path]
        self.tokens, self.parents = [], []

    def truncate(self, length: int) -> None:
        check_length(length, self.length)
        del self.committed[self.restorable(length) :]
        self.tokens, self.parents = [], []


class ChainModel:
    def __init__(self, network: Network, info: ModelInfo) -> None:
        self.info, self.network = info, network
        self._caches: WeakSet[ChainCache] = WeakSet()

    @property
    def kv_bytes(self) -> int:
        return sum(cache.nbytes for cache in self._caches)

    def free_memory(self) -> int:
        return self.network.free_memory()

    def new_cache(self) -> ChainCache:
        self._caches.add(cache := ChainCache(self))
        return cache

    def without(self, blocks: Sequence[int], *, briefly: bool = False) -> NoReturn:
        raise ModelError(
            f"{self.network.name} keeps its cache in its own way, so it cannot draft with part of "
            "itself; use another draft"
        )

    def forward(
        self, batch: Sequence[SequenceInput], hidden_layers: Sequence[int] = ()
    ) -> list[Output]:
        with self.network.running():
            return [self._run(seq, hidden_layers) for seq in batch]

    def _run(self, seq: SequenceInput, hidden_layers: Sequence[int]) -> Output:
        cache, first = seq.cache, seq.cache.pending
        assert isinstance(cache, ChainCache)
        check_parents(seq.parents, first)
        cache.tokens += seq.tokens
        cache.parents += seq.parents
        needs_logits = {first + node for node in seq.logits_indices}
        logits, hidden = dict[int, torch.Tensor](), dict[int, torch.Tensor]()
        uncomputed = set(range(first, cache.pending))
        while uncomputed:
            path = cache.path_to(max(uncomputed))
            new = [node for node in path if node in uncomputed]
            logits_nodes = next(
                (new[at:] for at, node in enumerate(new) if node in needs_logits), new[-1:]
            )
            text = cache.committed + [cache.tokens[node] for node in path]
            computed = self._compute(cache, text, len(new), len(logits_nodes), hidden_layers)
            logits |= dict(zip(logits_nodes, computed.logits[0], strict=True))
            if computed.hidden is not None:
                hidden |= dict(zip(new, computed.hidden[:, 0, -len(new) :].unbind(1), strict=True))
            uncomputed -= set(new)
        chosen = [logits[node] for node in sorted(needs_logits)]
        return self.network.output(
            torch.stack(chosen) if chosen else computed.logits[0, :0],
            torch.stack([hidden[node] for node in sorted(hidden)], dim=1) if hidden else None,
        )

    def _compute(
        self,
        cache: ChainCache,
        text: list[int],
        new: int,
        logits_count: int,
        hidden_layers: Sequence[int],
    ) -> Computed:
        """Computes at least the last `new` of `text`, with logits for the last `logits_count`."""
        shared = min(shared_length(cache.held, text), len(text) - new)
        past, surplus = cache.past, len(cache.held) - shared
        cache.past, cache.held = None, []  # a pass that fails leaves some layers ahead of others
        if not self.info.supports_rollback:
            # Many such models can carry their state on only by one token at a time.
            if past is None or surplus or len(text) > shared + 1:
                past, shared = None, 0
        elif self.info.state_bytes:
            past, shared = self._rolled_back(cache, past, shared, surplus)
            if len(text) - shared > _KEPT_STATES:
                cache.earliest = len(text) - _KEPT_STATES
        elif not shared:
            past = DynamicCache()  # with no config, it evicts nothing behind a sliding window
        elif surplus:
            past.crop(-surplus)
        tokens = torch.tensor([text[shared:]], device=self.network.device)
        computed = self.network.call(tokens, past, tokens.shape[1] - logits_count, hidden_layers)
        cache.past, cache.held = computed.past, text
        return computed

    def _rolled_back(
        self, cache: ChainCache, past: Any, shared: int, surplus: int
    ) -> tuple[Any, int]:
        """A recurrent model's cache, and the tokens that it holds."""
        if past is None or not shared or shared < cache.earliest:
            past, shared, cache.earliest = DynamicCache(config=self.network.base.config), 0, 0
            past.activate_past_recording(recurrent_states_to_keep=_KEPT_STATES)
        elif surplus or shared <= cache.length:
            past.crop(-surplus)  # which also drops the states that were kept
            cache.earliest = shared
        return past, shared
