"""Finds where the end of one text occurs in another, in bounded time."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

LONGEST_MATCH = 48

_ORDERS = (16, 8, 4, 2, 1)
_MAX_POSITIONS = 8  # examined for each query


def match_odds(length: int) -> float:
    """Roughly, the odds that a match of this many tokens goes on: 1 to 4 for one token, even for
    two, 12 to 1 for twelve. The planner refines them."""
    return float(0.25 * length**1.55)


class _Index(ABC):
    """For a few lengths of n-gram, the positions that follow each one. A query looks at a fixed
    number of positions."""

    def matches(self, tail: tuple[int, ...], near: int) -> dict[int, int]:
        """Positions that follow a suffix of `tail`, and that suffix's length. Longer matches come
        first, and among many, those closest to `near`."""
        found: dict[int, int] = {}
        for order in _ORDERS:
            if order <= len(tail):
                for position in self.positions(tail[-order:], near):
                    if position not in found:
                        found[position] = self._length(tail, position, order)
                if len(found) >= _MAX_POSITIONS // 2:
                    break
        return found

    @abstractmethod
    def positions(self, ngram: tuple[int, ...], near: int) -> Sequence[int]:
        """A few of those that follow `ngram`, in order."""

    @abstractmethod
    def _length(self, tail: Sequence[int], position: int, known: int) -> int: ...


class NgramIndex(_Index):
    """An immutable index of a fixed text, in at most 70 bytes a token.

    Each length of n-gram has one sorted array of keys: an n-gram's hash, with the position that
    follows it in the low bits. A table of where each value of the top bits starts leaves a query
    about one key to search. Two n-grams that share a hash cost only a wrong draft.
    """

    def __init__(self, tokens: Iterable[int]) -> None:
        self.tokens = text = tuple(tokens)
        bits = max(len(text), 2).bit_length()
        self._mask, self._shift = (1 << bits) - 1, 65 - bits
        self._middle = 1 << (bits - 2)  # hashes are signed, so 0 is in the middle bucket
        self._tables: dict[int, tuple[memoryview, memoryview]] = {}
        for order in _ORDERS:
            ngrams = zip(*(text[start:-1] for start in range(order)), strict=False)
            hashes = np.fromiter(map(hash, ngrams), np.int64)
            keys = np.sort(hashes & ~self._mask | np.arange(order, order + len(hashes)))
            buckets = (keys >> self._shift) + self._middle
            starts = np.bincount(buckets + 1, minlength=2 * self._middle + 1).cumsum()
            self._tables[order] = keys.data, starts.astype(np.int32).data

    def positions(self, ngram: tuple[int, ...], near: int) -> Sequence[int]:
        (keys, starts), mask = self._tables[len(ngram)], self._mask
        key = hash(ngram) & ~mask
        bucket = (key >> self._shift) + self._middle
        end = starts[bucket + 1]
        start = bisect_left(keys, key, starts[bucket], end)
        if start == end or keys[start] > key + mask:
            return ()
        if keys[end - 1] > key + mask:
            end = bisect_left(keys, key + mask, start, end)
        first = end - _MAX_POSITIONS
        if near < len(self.tokens):
            first = min(first, bisect_left(keys, key + near, start, end) - _MAX_POSITIONS // 4)
        return [found - key for found in keys[max(first, start) : first + _MAX_POSITIONS]]

    def _length(self, tail: Sequence[int], position: int, known: int) -> int:
        return _match_length(self.tokens, tail, position, known)


class GrowingIndex(_Index):
    """A fixed text's index, continued by one answer. Adding a token takes one dictionary entry for
    each length of n-gram. It gives the latest positions, so `near` must be its length."""

    def __init__(self, fixed: NgramIndex) -> None:
        self._fixed = fixed
        self.recent = list(fixed.tokens[-LONGEST_MATCH:])
        """The end of the fixed text, then the answer."""
        self._offset = len(fixed.tokens) - len(self.recent)
        self._positions: dict[tuple[int, ...], list[int]] = defaultdict(list)

    def __len__(self) -> int:
        return self._offset + len(self.recent)

    def __getitem__(self, position: int) -> int:
        offset = self._offset
        return self._fixed.tokens[position] if position < offset else self.recent[position - offset]

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            position, before = len(self), tuple(self.recent[-_ORDERS[0] :])
            for order in _ORDERS:
                if order <= position:
                    self._positions[before[-order:]].append(position)
            self.recent.append(token)

    def positions(self, ngram: tuple[int, ...], near: int) -> Sequence[int]:
        own = self._positions.get(ngram)
        if not own:
            return self._fixed.positions(ngram, near)
        if len(own) < _MAX_POSITIONS:
            own = [*self._fixed.positions(ngram, near), *own]
        return own[-_MAX_POSITIONS:]

    def _length(self, tail: Sequence[int], position: int, known: int) -> int:
        if position < len(self._fixed.tokens):
            return _match_length(self._fixed.tokens, tail, position, known)
        return _match_length(self.recent, tail, position - self._offset, known)


class IndexedTokens(tuple[int, ...]):
    """A prompt or a prediction that keeps its index, so that all choices of a request share one."""

    _index: NgramIndex | None = None

    @classmethod
    def of(cls, tokens: Iterable[int]) -> "IndexedTokens":
        return tokens if isinstance(tokens, IndexedTokens) else cls(tokens)

    def ngram_index(self) -> NgramIndex:
        # Python 3.11's cached_property has one lock for all instances, which a step would wait for.
        self._index = self._index or NgramIndex(self)
        return self._index

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


def _match_length(tokens: Sequence[int], tail: Sequence[int], position: int, known: int) -> int:
    limit = min(position, len(tail))
    while known < limit and tokens[position - known - 1] == tail[-known - 1]:
        known += 1
    return known
