"""Turns drafters' confidence into accept probabilities, and learns from each verified token."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from draftline.spec_decode.planner import constants
from draftline.spec_decode.protocol import Pick

LogOdds = dict[int, float]
"""One drafter's tokens at one node, each with its log-odds against all that it did not propose."""


def log_odds_of(picks: Sequence[Pick]) -> LogOdds:
    residual_mass = max(1 - sum(pick.confidence for pick in picks), constants.MIN_RESIDUAL_MASS)
    return {token: math.log(max(confidence, 1e-4) / residual_mass) for token, confidence in picks}


@dataclass(slots=True)
class _Weights:
    """They start by taking the drafter at its word."""

    bias: float = 0
    slope: float = 1
    agreement: float = field(default_factory=lambda: constants.AGREEMENT)
    # Recent evidence: the sums of 1, x and x * x over log-odds x, each weighted by the variance of
    # its outcome.
    moments: tuple[float, float, float] = (0, 0, 0)

    def learn(self, samples: Sequence[tuple[float, float, bool, bool]]) -> None:
        """One Newton step, on (log-odds, probability, accepted, shared) for each proposed token.

        Steps are small where outcomes are mixed and large where they have all gone one way, so
        trust is lost quickly, and won back quickly too.
        """
        ones, xs, squares = (moment * constants.CALIBRATION_MEMORY for moment in self.moments)
        bias_gradient = slope_gradient = 0.0
        for x, probability, accepted, shared in samples:
            variance, error = probability * (1 - probability), accepted - probability
            ones, xs, squares = ones + variance, xs + variance * x, squares + variance * x * x
            bias_gradient, slope_gradient = bias_gradient + error, slope_gradient + error * x
            self.agreement += constants.AGREEMENT_RATE * error * shared
        self.moments = ones, xs, squares
        ones, squares = ones + constants.BIAS_PRIOR, squares + constants.SLOPE_PRIOR
        determinant = ones * squares - xs * xs
        bias = self.bias + (squares * bias_gradient - xs * slope_gradient) / determinant
        slope = self.slope + (ones * slope_gradient - xs * bias_gradient) / determinant
        self.bias = min(max(bias, -constants.MAX_BIAS), constants.MAX_BIAS)
        self.slope = min(max(slope, 0), constants.MAX_SLOPE)
        self.agreement = min(max(self.agreement, 0), constants.MAX_AGREEMENT)


class Calibration:
    """A multinomial logistic model over the tokens proposed at a node, and "none of them"."""

    def __init__(self) -> None:
        self._weights: dict[int, _Weights] = defaultdict(_Weights)

    def probabilities(self, proposals: Mapping[int, LogOdds]) -> dict[int, float]:
        """`proposals` is keyed by drafter, and holds none that is empty."""
        scores: dict[int, float] = defaultdict(float)
        for drafter, proposal in proposals.items():
            weights = self._weights[drafter]
            for token, log_odds in proposal.items():
                agreement = weights.agreement * _is_shared(token, proposals)
                scores[token] += weights.bias + weights.slope * log_odds + agreement
        odds = {token: math.exp(min(score, 12)) for token, score in scores.items()}
        total = 1 + sum(odds.values())
        return {token: value / total for token, value in odds.items()}

    def learn(self, proposals: Mapping[int, LogOdds], actual: int) -> None:
        probabilities = self.probabilities(proposals)
        for drafter, proposal in proposals.items():
            self._weights[drafter].learn(
                [
                    (log_odds, probabilities[token], token == actual, _is_shared(token, proposals))
                    for token, log_odds in proposal.items()
                ]
            )


def _is_shared(token: int, proposals: Mapping[int, LogOdds]) -> bool:
    return len(proposals) > 1 and sum(token in proposal for proposal in proposals.values()) > 1
