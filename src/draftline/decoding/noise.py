"""Gumbel noise that depends only on the seed, the choice index, the position and the token id."""

import numpy as np
from numpy.typing import NDArray


class Noise:
    """Remembers each position's noise, since the drafter and the verifier both read it."""

    def __init__(self, seed: int, vocab_size: int, choice: int = 0) -> None:
        self._seed, self._vocab_size, self._choice = seed % 2**64, vocab_size, choice
        self._known: dict[int, NDArray[np.float32]] = {}

    def at(self, position: int) -> NDArray[np.float32]:
        if position not in self._known:
            # NumPy keeps the raw streams of its generators the same in every release.
            key = np.random.SeedSequence(self._seed, spawn_key=(self._choice, position))
            raw = np.random.SFC64(key).random_raw((self._vocab_size + 1) // 2)
            self._known[position] = _gumbel(raw.view(np.uint32)[: self._vocab_size])
        return self._known[position]

    def forget(self, position: int) -> None:
        self._known.pop(position, None)


def _gumbel(bits: NDArray[np.uint32]) -> NDArray[np.float32]:
    """-log(-log(1 - u)) for u strictly between 0 and 1.

    The large values, which let unlikely tokens win, come from tiny u. The second term puts back
    what 1 - u rounds away there; `log1p` would too, at five times the cost.
    """
    uniform = (bits.astype(np.float32) + np.float32(0.5)) * np.float32(2**-32 * (1 - 2**-24))
    rest = 1 - uniform
    waits = -np.log(rest) + (rest - 1 + uniform) / np.maximum(rest, 0.5)
    noise: NDArray[np.float32] = -np.log(waits)
    return noise
