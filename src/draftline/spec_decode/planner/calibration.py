"""Turns drafters' confidence into chances of acceptance, and learns from each verified token."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from draftline.spec_decode.planner import constants
from draftline.spec_decode.protocol import Pick

LogOdds = dict[int, float]
"""One drafter's tokens at one node, each with its log-odds against all that were not offered."""

_MIN_DOUBT = 0.002
_MEMORY = 0.99  # for each lesson
_STIFFNESS = 2.5  # evidence that is always assumed, which bounds a step


def log_odds_of(picks: Sequence[Pick]) -> LogOdds:
    doubt = max(1 - sum(pick.confidence for pick in picks), _MIN_DOUBT)
    return {token: math.log(max(confidence, 1e-4) / doubt) for token, confidence in picks}


@dataclass(slots=True)
class _Weights:
    """Starts by taking the drafter at its word."""

    bias: float = 0
    slope: float = 1
    agreement: float = 1  # for a token that another drafter offers too
    # Recent evidence: the sums of 1, x and x * x over log-odds x, each weighted by how uncertain
    # its outcome was.
    moments: tuple[float, float, float] = (0, 0, 0)

    def learn(self, samples: Sequence[tuple[float, float, bool, bool]]) -> None:
        """One Newton step on (log-odds, chance, accepted, shared) for each token of an offer.

        Steps are small where outcomes are mixed and large where they have been all one way, so
        trust is lost quickly, and won back quickly too.
        """
        ones, xs, squares = (it * _MEMORY for it in self.moments)
        error = tilt = 0.0
        for log_odds, probability, accepted, shared in samples:
            doubt, miss = probability * (1 - probability), accepted - probability
            ones, xs, squares = ones + doubt, xs + doubt * log_odds, squares + doubt * log_odds**2
            error, tilt = error + miss, tilt + miss * log_odds
            self.agreement = _clip(self.agreement + 0.03 * miss * shared, 0, 4)
        self.moments, before = (ones, xs, squares), self.bias
        ones, squares = ones + _STIFFNESS, squares + 8 * _STIFFNESS
        determinant = ones * squares - xs * xs
        self.bias = _clip(self.bias + (squares * error - xs * tilt) / determinant, -7, 7)
        self.slope = _clip(self.slope + (ones * tilt - xs * error) / determinant, 0, 3)
        if not constants.SLOPE:
            self.slope, self.bias = 1, _clip(before + error / ones, -7, 7)


def _clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


class Calibration:
    """A multinomial logistic model over the tokens offered at a node, and "none of them".

    A drafter has separate weights for each company that it keeps: what a lookup match is worth
    depends on whether a draft model has spoken too.
    """

    def __init__(self) -> None:
        self._weights: dict[tuple[int, ...], _Weights] = {}

    def probabilities(self, proposals: Mapping[int, LogOdds]) -> dict[int, float]:
        """`proposals` is keyed by drafter, and holds none that is empty."""
        scores: dict[int, float] = {}
        for drafter, proposal in proposals.items():
            weights = self._weights_for(drafter, proposals)
            for token, log_odds in proposal.items():
                score = weights.bias + weights.slope * log_odds
                if _is_shared(token, proposals):
                    score += weights.agreement * constants.AGREEMENT
                scores[token] = scores.get(token, 0) + score
        odds = {token: math.exp(min(score, 12)) for token, score in scores.items()}
        total = 1 + sum(odds.values())
        return {token: it / total for token, it in odds.items()}

    def learn(self, proposals: Mapping[int, LogOdds], actual: int) -> None:
        if not constants.CALIBRATE:
            return
        probabilities = self.probabilities(proposals)
        for drafter, proposal in proposals.items():
            self._weights_for(drafter, proposals).learn(
                [
                    (log_odds, probabilities[token], token == actual, _is_shared(token, proposals))
                    for token, log_odds in proposal.items()
                ]
            )

    def _weights_for(self, drafter: int, proposals: Mapping[int, LogOdds]) -> _Weights:
        key = (drafter, *sorted(proposals) * constants.COMPANY)
        return self._weights.get(key) or self._weights.setdefault(key, _Weights())


def _is_shared(token: int, proposals: Mapping[int, LogOdds]) -> bool:
    return len(proposals) > 1 and sum(token in proposal for proposal in proposals.values()) > 1
