"""The Model protocol for transformers models that must have their own cache, one text at a time.

That cache holds one branch. Any other is read again from where the two part, and a model that
cannot rewind reads it from the start.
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
from draftline.backends.torch.pending import check_length, check_parents, check_path
from draftline.errors import ModelError


class ChainCache:
    def __init__(self, model: "ChainModel") -> None:
        self._model, self._supports_rollback = model, model.info.supports_rollback
        self.committed: list[int] = []
        self.tokens: list[int] = []  # of the pending rows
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

    def path_to(self, row: int) -> list[int]:
        path = []
        while row != COMMITTED:
            path.append(row)
            row = self.parents[row]
        return path[::-1]

    def keep(self, path: Sequence[int]) -> None:
        check_path(path, self.parents)
        self.committed += [self.tokens[row] for row in path]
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
            return [self._run(rows, hidden_layers) for rows in batch]

    def _run(self, rows: SequenceInput, hidden_layers: Sequence[int]) -> Output:
        cache, first = rows.cache, rows.cache.pending
        assert isinstance(cache, ChainCache)
        check_parents(rows.parents, first)
        cache.tokens += rows.tokens
        cache.parents += rows.parents
        wanted = {first + row for row in rows.logits_indices}
        logits, hidden = dict[int, torch.Tensor](), dict[int, torch.Tensor]()
        unread = set(range(first, cache.pending))
        while unread:
            path = cache.path_to(max(unread))
            new = [row for row in path if row in unread]
            asked = next((new[at:] for at, row in enumerate(new) if row in wanted), new[-1:])
            text = cache.committed + [cache.tokens[row] for row in path]
            computed = self._read(cache, text, len(new), len(asked), hidden_layers)
            logits |= dict(zip(asked, computed.logits[0], strict=True))
            if computed.hidden is not None:
                hidden |= dict(zip(new, computed.hidden[:, 0, -len(new) :].unbind(1), strict=True))
            unread -= set(new)
        chosen = [logits[row] for row in sorted(wanted)]
        return self.network.output(
            torch.stack(chosen) if chosen else computed.logits[0, :0],
            torch.stack([hidden[row] for row in sorted(hidden)], dim=1) if hidden else None,
        )

    def _read(
        self, cache: ChainCache, text: list[int], new: int, asked: int, hidden_layers: Sequence[int]
    ) -> Computed:
        """Reads at least the last `new` tokens of `text`, with logits for the last `asked`."""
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
        computed = self.network.call(tokens, past, tokens.shape[1] - asked, hidden_layers)
        cache.past, cache.held = computed.past, text
        return computed
