"""What a target's pass costs on this machine, by its number of tokens."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from draftline.backends.model import Cache, Model, SequenceInput, prefill
from draftline.sampling.logits import to_host

_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 32)
_MAX_ROUNDS = 30


@dataclass(frozen=True)
class PassTimes:
    seconds: dict[int, float]
    context: int
    """The tokens that were in the cache."""

    def of(self, tokens: int) -> float:
        sizes, times = list(self.seconds), list(self.seconds.values())
        return float(np.interp(tokens, sizes, times)) * max(tokens / sizes[-1], 1)


class PassTimer:
    """It pools all that it has timed, so that one quiet or busy moment does not decide."""

    def __init__(self, target: Model, cache: Cache, text: Sequence[int]) -> None:
        """Passes take the end of `text`, which `cache` holds, and so use experts as it does."""
        start = max(cache.length - _SIZES[-1], 0)
        self._target, self._cache = target, cache.fork(start)
        prefill(self._cache, target, text[self._cache.length : start])
        self._tokens = [*text[start:], *[0] * _SIZES[-1]]
        room = target.info.context_length - self._cache.length
        self._times = {tokens: list[float]() for tokens in _SIZES if tokens <= room}

    def measure(self, rounds: int = 3, seconds: float = 4) -> PassTimes:
        """At least so many more rounds of every size, and more while there is time."""
        sizes, end = list(self._times), time.perf_counter() + seconds
        # Every figure is relative to one token, so that is timed most.
        order = [size for at in range(1, len(sizes) + 1, 4) for size in (1, *sizes[at : at + 4])]
        for done in range(_MAX_ROUNDS):
            if done >= rounds and time.perf_counter() > end:
                break
            for tokens in order:
                self._times[tokens].append(self._time(tokens))
        # A run's speed goes by the mean. Only a stall is cut short.
        means = {
            tokens: float(np.minimum(times, 2 * np.median(times)).mean())
            for tokens, times in self._times.items()
        }
        return PassTimes(means, self._cache.length)

    def _time(self, tokens: int) -> float:
        start = time.perf_counter()
        (output,) = self._target.forward(
            [SequenceInput.chain(self._cache, self._tokens[:tokens], range(tokens))]
        )
        to_host(output.logits[-1, :1])
        self._cache.keep([])
        return time.perf_counter() - start
