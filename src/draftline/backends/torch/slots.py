"""Keys and values in preallocated slots that all of a model's sequences share.

A sequence is a list of slots, so rollback moves no data, and the tensors stay where a CUDA graph
last saw them.
"""

import weakref
from array import array
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NoReturn

import numpy as np
import torch
from transformers.cache_utils import Cache

from draftline.backends.model import COMMITTED

SPARE = 0
"""The slot that padding is written to."""


class SlotPool:
    def __init__(self, capacity: int, slot_bytes: int) -> None:
        self.capacity, self.slot_bytes = capacity, slot_bytes
        # Keys, then values, each [capacity, heads, dim]. A layer's first pass gives their shapes.
        self.layers: dict[int, list[torch.Tensor]] = {}
        self._free = list(range(capacity - 1, SPARE, -1))
        self._owners = np.zeros(capacity, np.int32)
        self.dropped: deque[Sequence[int]] = deque()
        """Slots that a cache has let go of. The garbage collector may add to it at any time."""

    @property
    def free(self) -> int:
        while self.dropped:
            slots = np.array(self.dropped.popleft(), np.int64)
            self._owners[slots] -= 1
            self._free += slots[self._owners[slots] == 0].tolist()
        return len(self._free)

    @property
    def used_bytes(self) -> int:
        return (self.capacity - 1 - self.free) * self.slot_bytes

    def take(self, count: int) -> list[int]:
        slots = [self._free.pop() for _ in range(count)]
        self._owners[slots] = 1
        return slots

    def share(self, slots: Sequence[int]) -> None:
        self._owners[np.array(slots, np.int64)] += 1

    def grow(self, needed: int) -> None:
        """Makes room for `needed` slots, which moves every tensor."""
        capacity = self.capacity + max(needed, self.capacity // 2)
        for tensors in self.layers.values():
            for index, old in enumerate(tensors):
                tensors[index] = old.new_zeros((capacity, *old.shape[1:]))
                tensors[index][: self.capacity] = old[: self.capacity]
        self._free += range(self.capacity, capacity)
        self._owners = np.pad(self._owners, (0, capacity - self.capacity))
        self.capacity = capacity


class SlotCache:
    def __init__(self, pool: SlotPool) -> None:
        self._pool, self.length = pool, 0
        self.slots = array("q")  # the committed tokens, then the pending ones
        self.parents: list[int] = []
        weakref.finalize(self, pool.dropped.append, self.slots)

    @property
    def pending(self) -> int:
        return len(self.parents)

    @property
    def nbytes(self) -> int:
        return len(self.slots) * self._pool.slot_bytes

    def append(self, parents: Sequence[int]) -> None:
        check_parents(parents, self.pending)
        self.slots.extend(self._pool.take(len(parents)))
        self.parents += parents

    def fork(self, length: int) -> "SlotCache":
        other = SlotCache(self._pool)
        other.slots.extend(self.slots[: self.length])
        other.length = self.length
        self._pool.share(other.slots)
        other.truncate(length)
        return other

    def restorable(self, length: int) -> int:
        return length

    def keep(self, path: Sequence[int]) -> None:
        check_path(path, self.parents)
        pending = dict(enumerate(self.slots[self.length :]))
        self.slots[self.length :] = array("q", [pending.pop(node) for node in path])
        self._pool.dropped.append([*pending.values()])
        self.length, self.parents = len(self.slots), []

    def truncate(self, length: int) -> None:
        check_length(length, self.length)
        self._pool.dropped.append(self.slots[length:])
        del self.slots[length:]
        self.length, self.parents = length, []


class PoolOwner:
    """A model whose caches are slots of its own pool."""

    pool: SlotPool

    @property
    def kv_bytes(self) -> int:
        return self.pool.used_bytes

    def new_cache(self) -> SlotCache:
        return SlotCache(self.pool)


# What both kinds of PyTorch cache demand of their arguments. The extension checks its own.


def check_parents(parents: Sequence[int], pending: int) -> None:
    """`parents` are those of new tokens, which follow `pending` earlier ones."""
    if any(not COMMITTED <= parent < node for node, parent in enumerate(parents, pending)):
        raise ValueError("a parent must come before its child")


def check_path(path: Sequence[int], parents: Sequence[int]) -> None:
    for parent, node in pairwise([COMMITTED, *path]):
        if not 0 <= node < len(parents) or parents[node] != parent:
            raise ValueError("the tokens to keep must be a path from the committed ones")


def check_length(length: int, committed: int) -> None:
    if not 0 <= length <= committed:
        raise ValueError("the length must be at most the cache's")


class SlotAccess(Cache):
    """What a transformers model takes for its cache during one pass."""

    def __init__(self, pool: SlotPool, writes: torch.Tensor, reads: torch.Tensor) -> None:
        """`writes` is [batch, tokens], and `reads` [batch, context]."""
        super().__init__(layers=[])
        self._pool, self._writes, self._reads = pool, writes.flatten(), reads

    def update(
        self, key_states: Any, value_states: Any, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """All four tensors are [batch, heads, tokens or context, dim]."""
        pool, new = self._pool, (key_states, value_states)
        if layer_idx not in pool.layers:
            pool.layers[layer_idx] = [
                states.new_zeros((pool.capacity, states.shape[1], states.shape[3]))
                for states in new
            ]
        writes, reads = self._writes.to(key_states.device), self._reads.to(key_states.device)
        seen = []
        for stored, states in zip(pool.layers[layer_idx], new, strict=True):
            stored.index_copy_(0, writes, states.transpose(1, 2).flatten(0, 1))
            context = stored.index_select(0, reads.flatten())
            seen.append(context.view(*reads.shape, *stored.shape[1:]).transpose(1, 2))
        return seen[0], seen[1]

    def get_seq_length(self, layer_idx: int = 0) -> NoReturn:
        raise NotImplementedError("the model finds positions from its cache's length")
