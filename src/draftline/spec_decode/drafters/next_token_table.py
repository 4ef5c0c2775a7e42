"""The target's likeliest next tokens after short contexts, with back-off from long ones to short.

Observations are kept one by one in a ring, not summed. The oldest then leave by themselves, two
tables merge by joining, and a query can leave out those of one prompt.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftline.spec_decode.protocol import Pick

CONTEXT, WIDTH = 8, 8
OBSERVATION = np.dtype(
    [
        ("salt", "<u8"),  # a hash
        ("prompt", "<u8"),  # a hash
        ("context", "<i4", CONTEXT),  # the latest token first, and -1 before the text
        ("tokens", "<i4", WIDTH),
        ("probabilities", "<f2", WIDTH),
    ]
)
CAPACITY = 1 << 18

Observations = NDArray[np.void]

_ORDERS = np.array([1, 2, 3, 5])  # the lengths of context that are indexed
_BUCKET_BITS = 19
MAX_BYTES = CAPACITY * (OBSERVATION.itemsize + 8 * len(_ORDERS)) + (8 << _BUCKET_BITS)
_MIN_PROBABILITY = 0.03  # of a pick
_RECENT = 32  # observations read for each order
_PRIORS = (4, 2, 2, 3, 4, 6, 8, 8)
"""For each length of context, how many observations the shorter contexts count as."""
_FURTHER_MATCH, _SAME_PROMPT, _USED_TOKEN = 2.0, 3.0, 3.0
"""Weights: for each token of a context that matches beyond a mismatch, for an observation from the
same prompt, and for a token that the text already holds. Together they add 3% to tokens a pass."""
_MULTIPLIERS = np.array([pow(0x9E3779B97F4A7C15, n, 1 << 64) for n in range(1, 9)], np.uint64)
_ORDER_STARTS = np.arange(len(_ORDERS), dtype=np.uint64) << np.uint64(_BUCKET_BITS - 2)


class Text(NamedTuple):
    """What a prediction is for."""

    salt: int
    prompt: int
    tokens: set[int]


class NextTokenTable:
    def __init__(self, capacity: int = CAPACITY) -> None:
        self.capacity = capacity
        self.count = 0  # observations are numbered from 1, so this is the latest's number
        self._hidden_until = 0
        self._ring = np.zeros(capacity, OBSERVATION)
        # Hash chains: each bucket's latest number, and for each observation the one before it.
        self._latest = np.zeros(1 << _BUCKET_BITS, np.int64)
        self._earlier = np.zeros(capacity * len(_ORDERS), np.int64)

    def since(self, count: int) -> Observations:
        """A copy of those that have been added since there were `count`, and are still here."""
        first = max(count, self.count - self.capacity) + 1
        return self._ring[np.arange(first, self.count + 1) % self.capacity]

    def add(self, observations: Observations) -> None:
        observations = observations[-self.capacity :]
        numbers = np.arange(self.count + 1, self.count + 1 + len(observations))
        self._ring[numbers % self.capacity] = observations
        buckets = _buckets(observations["context"], observations["salt"][:, None]).tolist()
        latest, earlier = self._latest.data, self._earlier.data
        for number, own in enumerate(buckets, self.count + 1):
            for link, bucket in enumerate(own, number % self.capacity * len(own)):
                earlier[link], latest[bucket] = latest[bucket], number
        self.count += len(observations)

    def predict(self, contexts: Sequence[Sequence[int]], text: Text) -> list[list[Pick]]:
        table = np.array(contexts, np.int32).reshape(-1, CONTEXT)
        buckets = _buckets(table, np.uint64(text.salt)).tolist()
        return [self._picks(*both, text) for both in zip(table, buckets, strict=True)]

    def hide_own_answers(self) -> None:
        """What has been observed so far will not predict for the prompt that it came from."""
        self._hidden_until = self.count

    def _picks(self, context: NDArray[np.int32], buckets: list[int], text: Text) -> list[Pick]:
        if not (recent := self._recent(buckets)):
            return []
        numbers = np.fromiter(recent, np.int64, len(recent))
        found = self._ring.take(numbers % self.capacity)
        matches, is_own = found["context"] == context, found["prompt"] == text.prompt
        lengths = np.logical_and.accumulate(matches, axis=1).sum(axis=1)
        lengths[(found["salt"] != text.salt) | (is_own & (numbers <= self._hidden_until))] = 0
        if not lengths.any():
            return []
        weights = _weights(lengths)
        tilted = weights * _FURTHER_MATCH ** (matches.sum(axis=1) - lengths)
        tilted[is_own] *= _SAME_PROMPT
        return _likeliest(found, tilted * (weights.sum() / tilted.sum()), text.tokens)

    def _recent(self, buckets: Sequence[int]) -> set[int]:
        latest, earlier, numbers = self._latest.data, self._earlier.data, set[int]()
        capacity, orders = self.capacity, len(buckets)
        oldest = max(self.count - capacity, 0) + 1
        for order, bucket in enumerate(buckets):
            number = latest[bucket]
            for _ in range(_RECENT):
                if number < oldest:
                    break
                numbers.add(number)
                number = earlier[number % capacity * orders + order]
        return numbers


def _buckets(
    contexts: NDArray[np.int32], salts: NDArray[np.uint64] | np.uint64
) -> NDArray[np.uint64]:
    """For each context and order. The top two bits are the order's, so that chains do not cross."""
    sums = np.cumsum((contexts + 2).astype(np.uint64) * _MULTIPLIERS, axis=1)[:, _ORDERS - 1]
    hashes = (sums ^ salts) * _MULTIPLIERS[0] >> np.uint64(66 - _BUCKET_BITS)
    return np.asarray(hashes + _ORDER_STARTS)


def _weights(lengths: NDArray[np.int64]) -> NDArray[np.float32]:
    """Of observations whose contexts match for so many tokens. The estimate at each length is the
    mean of those that match so far, with the estimate at the length before as its prior."""
    counts, matching, left = np.bincount(lengths, minlength=CONTEXT + 1).tolist(), 0, 1.0
    shares = [0.0] * (CONTEXT + 1)
    for length in range(CONTEXT, 0, -1):
        if matching := matching + counts[length]:
            shares[length] = left / (matching + _PRIORS[length - 1])
            left = shares[length] * _PRIORS[length - 1]
    return np.cumsum(shares, dtype=np.float32)[lengths]


def _likeliest(found: Observations, weights: NDArray[np.floating], used: set[int]) -> list[Pick]:
    tokens = found["tokens"].ravel()
    masses = (found["probabilities"] * weights[:, None]).ravel()
    kept, totals = masses > _MIN_PROBABILITY / 20, dict[int, float]()
    for token, mass in zip(tokens[kept].tolist(), masses[kept].tolist(), strict=True):
        totals[token] = totals.get(token, 0) + mass
    total = sum(totals.values())
    for token in used.intersection(totals):
        totals[token] *= _USED_TOKEN
    scale = total / (sum(totals.values()) or 1)
    return [
        Pick(token, mass * scale)
        for token, mass in totals.items()
        if mass * scale > _MIN_PROBABILITY
    ]
