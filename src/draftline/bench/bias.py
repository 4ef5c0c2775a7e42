"""Tests whether tokens were drawn from the distributions that they should have been.

Each token has a distribution of its own, so each is scored against that. Given the text before it,
a score has a known mean and variance if the sampling is exact, and their sum is close to normal.
"""

import math
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

FALSE_ALARMS, POWER = 1e-4, 0.9

_TESTS = 4
_MAX_SURPRISE = 8  # nats; one very rare token must not decide a test


@dataclass
class _Sum:
    excess: float = 0
    variance: float = 0

    def add(self, scores: NDArray[Any], probabilities: NDArray[np.float64], token: int) -> None:
        mean = float((probabilities * scores).sum())
        self.excess += float(scores[token]) - mean
        self.variance += float((probabilities * (scores - mean) ** 2).sum())

    def p_value(self) -> float:
        # With next to no variance the sum is far from normal, and the floor keeps it from alarming.
        return 2 * NormalDist().cdf(-abs(self.excess) / math.sqrt(self.variance + 4))


@dataclass
class BiasTest:
    random: np.random.Generator = field(default_factory=np.random.default_rng)
    impossible: int = 0
    _likeliest: _Sum = field(default_factory=_Sum)
    _favoured: _Sum = field(default_factory=_Sum)
    _surprise: _Sum = field(default_factory=_Sum)
    _quantiles: list[float] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        return len(self._quantiles) + self.impossible

    def add(
        self, probabilities: NDArray[np.float64], favoured: NDArray[np.bool], token: int
    ) -> None:
        """`favoured` marks the drafters' tokens, and must not depend on `token`."""
        if not (own := probabilities[token]):
            self.impossible += 1
            return
        self._likeliest.add(probabilities == probabilities.max(), probabilities, token)
        self._favoured.add(favoured, probabilities, token)
        self._surprise.add(
            -np.log(np.maximum(probabilities, math.exp(-_MAX_SURPRISE))), probabilities, token
        )
        # Its place among the tokens in order of probability, which should be uniform from 0 to 1.
        tied = probabilities[probabilities == own].sum()
        self._quantiles.append(
            probabilities[probabilities > own].sum() + self.random.random() * tied
        )

    def result(self) -> dict[str, Any]:
        count = max(len(self._quantiles), 1)
        gaps = np.sort(self._quantiles) - (np.arange(len(self._quantiles)) + 0.5) / count
        distance = float(np.abs(gaps).max(initial=0)) + 0.5 / count
        p_values = {
            "likeliest": self._likeliest.p_value(),
            "favoured": self._favoured.p_value(),
            "surprise": self._surprise.p_value(),
            "ranks": min(2 * math.exp(-2 * count * distance**2), 1),  # Dvoretzky-Kiefer-Wolfowitz
        }
        deviations = NormalDist().inv_cdf(1 - FALSE_ALARMS / _TESTS / 2) + NormalDist().inv_cdf(
            POWER
        )
        variance = max(self._likeliest.variance, self._favoured.variance)
        return {
            "tokens": self.tokens,
            "impossible_tokens": self.impossible,
            "p_values": p_values,
            "biased": min(p_values.values()) < FALSE_ALARMS / _TESTS,
            "observed_shift": self._favoured.excess / count,
            "detectable_shift": min(deviations * math.sqrt(variance + 4) / count, 1),
        }
