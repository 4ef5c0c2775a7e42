"""The target's hidden states for a sequence, kept beside its KV cache for drafters."""

from collections.abc import Sequence
from copy import copy
from weakref import WeakValueDictionary

import numpy as np

from draftline.backends.cache.hashed_text import PAGE_TOKENS
from draftline.backends.model import States
from draftline.errors import UsageError


class HiddenStateCache:
    """Forks share the pages that they have filled."""

    def __init__(self, layers: Sequence[int], hidden_size: int, *, keeps_all: bool = True) -> None:
        """Unless it `keeps_all`, only the newest state can be read, and a fork starts with none."""
        self.layers, self.length, self.keeps_all = layers, 0, keeps_all and bool(layers)
        self.pages: dict[int, States] = {}  # by number, each [layers, PAGE_TOKENS, hidden size]
        self._shape = len(layers), PAGE_TOKENS, hidden_size
        self._page_bytes = 4 * len(layers) * PAGE_TOKENS * hidden_size
        self._pages_of_all_forks = WeakValueDictionary[int, States]()

    @property
    def nbytes(self) -> int:
        return len(self.pages) * self._page_bytes

    @property
    def bytes_of_all_forks(self) -> int:
        return len(self._pages_of_all_forks) * self._page_bytes

    def bytes_for(self, tokens: int) -> int:
        return (-(-tokens // PAGE_TOKENS) if self.keeps_all else 1) * self._page_bytes

    def fork(self, length: int) -> "HiddenStateCache":
        other, (whole, rest) = copy(self), divmod(length if self.keeps_all else 0, PAGE_TOKENS)
        other.length, other.pages = length, {number: self.pages[number] for number in range(whole)}
        if rest:
            other.length -= rest
            other.extend(self.pages[whole][:, :rest])
        return other

    def allocate(self, length: int) -> None:
        """Gives an empty cache whole pages, which are then written from the disk."""
        self.length = length
        for number in range(length // PAGE_TOKENS if self.keeps_all else 0):
            self._add_page(number)

    def extend(self, states: States) -> None:
        """`states` is [layers, tokens, hidden size]."""
        while states.shape[1]:
            number, start = divmod(self.length, PAGE_TOKENS)
            page = self.pages[number] if number in self.pages else self._add_page(number)
            part, states = states[:, : PAGE_TOKENS - start], states[:, PAGE_TOKENS - start :]
            page[:, start : start + part.shape[1]] = part
            self.length += part.shape[1]

    def rows(self, layer: int, start: int = 0, stop: int | None = None) -> States:
        """Returns a copy of one layer's states, from `start` to `stop` as in a slice."""
        if layer not in self.layers:
            raise UsageError(f"layer {layer} is not among the drafter's hidden_layers")
        (start, stop, _), at = slice(start, stop).indices(self.length), self.layers.index(layer)
        parts = [
            self.pages[first // PAGE_TOKENS][at, max(start - first, 0) : stop - first]
            for first in range(start - start % PAGE_TOKENS, stop, PAGE_TOKENS)
        ]
        return np.concatenate(parts) if parts else np.empty((0, self._shape[2]), np.float32)

    def _add_page(self, number: int) -> States:
        if not self.keeps_all:
            self.pages.clear()
        self.pages[number] = page = np.empty(self._shape, np.float32)
        self._pages_of_all_forks[id(page)] = page
        return page
