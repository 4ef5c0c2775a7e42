"""Turns drafters' confidence into chances of acceptance, and learns from each verified token."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from draftline.spec_decode.protocol import Pick

Offer = dict[int, float]
"""One drafter's tokens at one node, each with its log-odds against all that were not offered."""

_MIN_DOUBT = 0.002
_MEMORY = 0.99  # for each lesson
_STIFFNESS = 2.5  # evidence that is always assumed, which bounds a step


def offer_of(picks: Sequence[Pick]) -> Offer:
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

    def learn(self, lessons: Sequence[tuple[float, float, bool, bool]]) -> None:
        """One Newton step on (log-odds, chance, accepted, shared) for each token of an offer.

        Steps are small where outcomes are mixed and large where they have been all one way, so
        trust is lost quickly, and won back quickly too.
        """
        ones, xs, squares = (it * _MEMORY for it in self.moments)
        error = tilt = 0.0
        for log_odds, chance, accepted, shared in lessons:
            doubt, miss = chance * (1 - chance), accepted - chance
            ones, xs, squares = ones + doubt, xs + doubt * log_odds, squares + doubt * log_odds**2
            error, tilt = error + miss, tilt + miss * log_odds
            self.agreement = _within(self.agreement + 0.03 * miss * shared, 0, 4)
        self.moments = ones, xs, squares
        ones, squares = ones + _STIFFNESS, squares + 8 * _STIFFNESS
        determinant = ones * squares - xs * xs
        self.bias = _within(self.bias + (squares * error - xs * tilt) / determinant, -7, 7)
        self.slope = _within(self.slope + (ones * tilt - xs * error) / determinant, 0, 3)


def _within(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


class Calibration:
    """A multinomial logistic model over the tokens offered at a node, and "none of them".

    A drafter has separate weights for each company that it keeps: what a lookup match is worth
    depends on whether a draft model has spoken too.
    """

    def __init__(self) -> None:
        self._weights: dict[tuple[int, ...], _Weights] = {}

    def probabilities(self, offers: Mapping[int, Offer]) -> dict[int, float]:
        """`offers` is keyed by drafter, and holds none that is empty."""
        scores: dict[int, float] = {}
        for drafter, offer in offers.items():
            weights = self._weights_for(drafter, offers)
            for token, log_odds in offer.items():
                score = weights.bias + weights.slope * log_odds
                if _is_shared(token, offers):
                    score += weights.agreement
                scores[token] = scores.get(token, 0) + score
        odds = {token: math.exp(min(score, 12)) for token, score in scores.items()}
        total = 1 + sum(odds.values())
        return {token: it / total for token, it in odds.items()}

    def learn(self, offers: Mapping[int, Offer], actual: int) -> None:
        probabilities = self.probabilities(offers)
        for drafter, offer in offers.items():
            self._weights_for(drafter, offers).learn(
                [
                    (log_odds, probabilities[token], token == actual, _is_shared(token, offers))
                    for token, log_odds in offer.items()
                ]
            )

    def _weights_for(self, drafter: int, offers: Mapping[int, Offer]) -> _Weights:
        key = (drafter, *sorted(offers))
        return self._weights.get(key) or self._weights.setdefault(key, _Weights())


def _is_shared(token: int, offers: Mapping[int, Offer]) -> bool:
    return len(offers) > 1 and sum(token in offer for offer in offers.values()) > 1
