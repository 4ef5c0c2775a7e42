"""What a target's pass costs on this machine, by its number of rows."""

import time
from dataclasses import dataclass
from statistics import median

import numpy as np

from draftline.backends.model import Cache, Model, Rows
from draftline.decoding.arrays import to_host

ROWS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32)

_FEWEST_ROUNDS, _MOST_ROUNDS, _ENOUGH_SECONDS = 3, 30, 4


@dataclass(frozen=True)
class PassTimes:
    seconds: dict[int, float]
    context: int
    """The rows that were in the cache."""

    def of(self, rows: int) -> float:
        sizes, times = list(self.seconds), list(self.seconds.values())
        return float(np.interp(rows, sizes, times)) * max(rows / sizes[-1], 1)


def time_passes(target: Model, cache: Cache) -> PassTimes:
    """Medians over rounds of every size. `cache` is left as it was."""
    sizes = [it for it in ROWS if cache.length + it <= target.info.context_length] or [1]
    times, start = {rows: list[float]() for rows in sizes}, time.perf_counter()
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.perf_counter() - start > _ENOUGH_SECONDS:
            break
        # Every figure is relative to one row, so that is timed most.
        for rows in (it for at in range(1, len(sizes) + 1, 3) for it in (1, *sizes[at : at + 3])):
            before = time.perf_counter()
            (output,) = target.forward([Rows.chain(cache, [0] * rows, range(rows))])
            to_host(output.logits[-1, :1])
            times[rows].append(time.perf_counter() - before)
            cache.keep([])
    return PassTimes({rows: median(it) for rows, it in times.items()}, cache.length)
