"""What a drafter costs, how it has done lately, and when one that does not pay gets another try."""

from collections.abc import Iterable

from draftline.spec_decode.base import Cost
from draftline.spec_decode.planner import constants


class DrafterStats:
    """Costs are in one-token target passes, a unit that stays true when the load changes."""

    def __init__(self, declared: Cost, token_cost: float) -> None:
        """`token_cost` is the target's, for each token of a prefill."""
        self.declared, self.is_timed = declared, False
        self.call_cost, self.prefill_cost = declared.traffic, token_cost * declared.arithmetic
        self._mean, self._variance = constants.FIRST_MEAN, constants.FIRST_DEVIATION**2
        self._misses, self._probe_budget, self._is_probing = 0, 0.0, False

    def expected_probabilities(self) -> tuple[float, float]:
        """Returns a low and a high guess at the accept probability of its next best token."""
        cap, deviation = constants.MISS_DECAY**self._misses, self._variance**0.5
        return min(max(self._mean - deviation, 0), cap), min(self._mean + deviation, cap)

    def probe(self, cost: float) -> bool:
        """Says whether to call it although it does not seem to pay. One that reads more weights
        for each token than the target does can never pay."""
        could_pay = self.declared.traffic < self.declared.depth
        self._is_probing = could_pay and self._probe_budget >= cost
        self._probe_budget -= cost * self._is_probing
        return self._is_probing

    def observe_call(self, nodes: int, backlog: int, cost: float, best: Iterable[float]) -> None:
        for probability in best:
            error = probability - self._mean
            self._mean += constants.HISTORY_RATE * error
            self._variance += constants.HISTORY_RATE * (error * error - self._variance)
        if backlog > constants.MIN_PREFILL:
            call = self.call_cost * (1 + constants.FURTHER_NODE * (nodes - 1))
            self.prefill_cost = _follow(self.prefill_cost, max(cost - call, cost / 4) / backlog)
        else:
            call = cost / (1 + constants.FURTHER_NODE * (nodes + backlog - 1))
            self.call_cost, self.is_timed = _follow(self.call_cost * self.is_timed, call), True

    def observe_step(self, time: float, hit: bool | None) -> None:
        """`hit` is whether it proposed the next token, or None if it was not asked."""
        self._probe_budget += constants.PROBE_SHARE * time
        if hit is not None:
            self._misses = 0 if hit else self._misses + 1
            if not self._is_probing:  # it was called on its merits
                self._probe_budget = 0
        self._is_probing = False


def _follow(estimate: float, timing: float) -> float:
    """A timing can be far too long by accident. An estimate of 0 is no estimate."""
    if not estimate:
        return timing
    timing = min(timing, constants.MAX_COST_RISE * estimate)
    return estimate + constants.COST_RATE * (timing - estimate)
