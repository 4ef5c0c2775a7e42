"""Gumbel noise that depends only on the seed, the choice index, the position and the token id."""

import numpy as np

from draftline.sampling.arrays import Array, is_tensor, library_of, to_device_of


class GumbelNoise:
    """Remembers each position's noise, since the drafter and the verifier both read it."""

    def __init__(self, seed: int, vocab_size: int, choice: int = 0) -> None:
        self._seed, self._vocab_size, self._choice = seed % 2**64, vocab_size, choice
        self._known: dict[tuple[int, object], Array] = {}

    def at(self, position: int, near: Array = None) -> Array:
        """The noise is worked out where `near` is, from the same bits everywhere."""
        key = position, near.device if is_tensor(near) else None
        if key not in self._known:
            # NumPy keeps the raw streams of its generators the same in every release.
            seeds = np.random.SeedSequence(self._seed, spawn_key=(self._choice, position))
            raw = np.random.SFC64(seeds).random_raw((self._vocab_size + 1) // 2)
            bits = raw.view(np.uint32)[: self._vocab_size].astype(np.float32)
            self._known[key] = _gumbel(to_device_of(near, bits))
        return self._known[key]

    def forget_before(self, position: int) -> None:
        self._known = {key: noise for key, noise in self._known.items() if key[0] >= position}


def _gumbel(bits: Array) -> Array:
    """-log(-log(1 - u)) for u strictly between 0 and 1, from numbers of up to 2^32.

    The large values, which let unlikely tokens win, come from tiny u. The second term puts back
    what 1 - u rounds away there; `log1p` would too, at five times the cost.
    """
    xp = library_of(bits)
    uniform = (bits + 0.5) * (2**-32 * (1 - 2**-24))
    rest = 1 - uniform
    return -xp.log((rest - 1 + uniform) / xp.clip(rest, 0.5, None) - xp.log(rest))
