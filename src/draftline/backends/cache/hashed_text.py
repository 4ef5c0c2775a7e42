"""Tokens with a hash for each page, so that two long texts are compared in a few steps."""

import hashlib
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from itertools import compress, count
from operator import ne

PAGE_TOKENS = 64
"""Unrelated requests share only whole pages of this many tokens, on any back end."""


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens both begin with."""
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))


def whole_pages(length: int) -> int:
    """Rounds a number of tokens down to the end of a page."""
    return length - length % PAGE_TOKENS


class HashedText:
    def __init__(self, salt: str, tokens: Sequence[int]) -> None:
        """`tokens` is not copied, and may grow at its end."""
        self.salt, self.tokens = salt, tokens
        self._digest, self._hashes = hashlib.sha256(repr(salt).encode()), list[bytes]()

    @property
    def page_hashes(self) -> Sequence[bytes]:
        """For each whole page, a hash of the salt and of every token up to the page's end."""
        hashed = len(self._hashes) * PAGE_TOKENS
        for start in range(hashed, whole_pages(len(self.tokens)), PAGE_TOKENS):
            self._digest.update(array("i", self.tokens[start : start + PAGE_TOKENS]))
            self._hashes.append(self._digest.digest())
        return self._hashes

    def shared_length(self, other: "HashedText") -> int:
        """Texts with different salts share nothing."""
        if self.salt != other.salt:
            return 0
        first, second = self.page_hashes, other.page_hashes
        both = range(min(len(first), len(second)))
        start = PAGE_TOKENS * bisect_left(both, True, key=lambda page: first[page] != second[page])
        rest = slice(start, start + PAGE_TOKENS)
        return start + shared_length(self.tokens[rest], other.tokens[rest])
