"""Which tokens a drafter scores, where its output matrix would be much of its time.

It scores the frequent ones (as in FR-Spec, Zhao et al. 2025), and those that the request has shown.
A tokenizer numbers its merges by frequency, so the frequent ones are its first.
"""

import string
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from draftline.backends.model import BAND
from draftline.text.tokenizer import Tokenizer

_FREQUENT_SHARE, _MAX_FREQUENT = 1 / 4, 32_768
_LARGE_VOCABULARY = 40_000
_MAX_OWN_BANDS, _PROMPT_TAIL = 256, 2048
# Text that keeps leaving the subset, as most languages but English do, gets the whole vocabulary.
_MAX_MISSES, _MISS_RATE = 0.15, 1 / 64

Bands = NDArray[np.int32]


def frequent_bands(tokenizer: Tokenizer, vocab_size: int) -> frozenset[int] | None:
    """None if all tokens are to be scored. Added tokens come last, and in SentencePiece so do
    single characters."""
    if vocab_size <= _LARGE_VOCABULARY:
        return None
    characters = (token for text in string.printable for token in tokenizer.encode(text))
    frequent = min(int(_FREQUENT_SHARE * vocab_size), _MAX_FREQUENT)
    tokens = {*range(0, frequent, BAND), *characters, *tokenizer.added_ids()}
    return frozenset(token // BAND for token in tokens if token < vocab_size)


class VocabularySubset:
    """For one request."""

    def __init__(
        self, frequent: frozenset[int] | None, vocab_size: int, prompt: Sequence[int]
    ) -> None:
        self._frequent, self._size, self._misses = frequent, vocab_size, 0.0
        self._own: dict[int, None] = {}  # the one that was seen longest ago comes first
        self._bands: Bands | None = None
        self.observe(prompt[-_PROMPT_TAIL:])

    @property
    def bands(self) -> Bands | None:
        if self._frequent is None or self._misses > _MAX_MISSES:
            return None
        if self._bands is None:
            self._bands = np.fromiter([*self._frequent, *self._own], np.int32)
        return self._bands

    def observe(self, tokens: Sequence[int]) -> None:
        if self._frequent is None:
            return
        for band in (token // BAND for token in tokens if token < self._size):
            is_rare = band not in self._frequent
            is_miss = is_rare and self._own.pop(band, True) is not None
            self._misses += _MISS_RATE * (is_miss - self._misses)
            if is_rare:
                self._own[band] = None
            if len(self._own) > _MAX_OWN_BANDS:
                del self._own[next(iter(self._own))]
            if is_miss:
                self._bands = None
