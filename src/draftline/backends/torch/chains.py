"""The Model protocol for transformers models that must have their own cache, one text at a time.

That cache holds one branch. Any other is computed again from where the two part, or from the
start if the model has no rollback.
"""

from collections.abc import Sequence
from copy import copy
from typing import Any, NoReturn
from weakref import WeakSet

import torch
from transformers.cache_utils import DynamicCache

from draftline.backends.model import COMMITTED, ModelInfo, Output, SequenceInput
from draftline.backends.prefix_cache import shared_length
from draftline.backends.torch.network import Computed, Network
from draftline.backends.torch.slots import check_length, check_parents, check_path
from draftline.errors import ModelError


class ChainCache:
    def __init__(self, model: "ChainModel") -> None:
        self._model, self._supports_rollback = model, model.info.supports_rollback
        self.committed: list[int] = []
        self.tokens: list[int] = []  # the pending ones
        self.parents: list[int] = []
        self.past: Any = None  # the model's own cache
        self.held: list[int] = []  # the text in it

    @property
    def length(self) -> int:
        return len(self.committed)

    @property
    def pending(self) -> int:
        return len(self.tokens)

    @property
    def nbytes(self) -> int:
        return len(self.held) * self._model.info.kv_bytes_per_token

    def fork(self, length: int) -> "ChainCache":
        other = self._model.new_cache()
        other.committed = self.committed.copy()
        other.truncate(length)
        if other.committed and self.past is not None:
            # Its layers replace their tensors and never write to them.
            other.past, other.held = copy(self.past), self.held
            other.past.layers = [copy(layer) for layer in self.past.layers]
        return other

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
        del self.committed[length if self._supports_rollback else 0 :]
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
        elif not shared:
            past = DynamicCache()  # with no config, it evicts nothing behind a sliding window
        elif surplus:
            past.crop(-surplus)
        tokens = torch.tensor([text[shared:]], device=self.network.device)
        computed = self.network.call(tokens, past, tokens.shape[1] - logits_count, hidden_layers)
        cache.past, cache.held = computed.past, text
        return computed
