"""What a drafter costs, how it has done lately, and when one that does not pay gets another try."""

from collections import deque
from collections.abc import Iterable

from draftline.spec_decode.planner import constants


class DrafterStats:
    """Costs are in one-token target passes, a unit that stays true when the load changes."""

    def __init__(self, call_cost: float = 0, prefill_cost: float = 0) -> None:
        """The costs are estimates, of one call and of each token of a backlog."""
        self.call_cost, self.prefill_cost, self._timed = call_cost, prefill_cost, False
        self._history = deque(constants.FIRST_HISTORY, maxlen=constants.HISTORY)
        self._misses = self._idle_steps = 0
        self._probe_budget, self._probing = 0.0, False

    @property
    def is_in_use(self) -> bool:
        return self._idle_steps <= constants.IN_USE_STEPS

    @property
    def is_doing_well(self) -> bool:
        return sum(self._history) > constants.DOING_WELL * len(self._history)

    def cost_of(self, paths: int) -> float:
        return self.call_cost * (1 + constants.FURTHER_PATH * (paths - 1))

    def expected_probabilities(self) -> list[float]:
        """Samples of the accept probability that its next best token will have."""
        cap = constants.MISS_DECAY**self._misses
        return [min(probability, cap) for probability in self._history]

    def probe(self, cost: float) -> bool:
        """Whether to call it all the same."""
        self._probing = self._probe_budget >= cost
        self._probe_budget -= cost * self._probing
        return self._probing

    def observe_call(
        self, paths: int, backlog: int, cost: float, best_probabilities: Iterable[float]
    ) -> None:
        self._history += best_probabilities
        self._idle_steps = 0
        if backlog > constants.MIN_PREFILL:
            prefill = max(cost - self.cost_of(paths), cost / 4)
            self.prefill_cost = _follow(self.prefill_cost, prefill / backlog)
        else:
            call = cost / (1 + constants.FURTHER_PATH * (paths + backlog - 1))
            self.call_cost, self._timed = _follow(self.call_cost * self._timed, call), True

    def change_unit(self, ratio: float) -> None:
        """A one-token pass takes `ratio` times as long as was thought when it was timed."""
        if self._timed:
            self.call_cost /= ratio

    def observe_step(self, time: float, hit: bool | None) -> None:
        """`hit` is whether it proposed the next token, or None if it was not asked."""
        self._probe_budget += constants.PROBE_SHARE * time
        self._idle_steps += 1
        if hit is not None:
            self._misses = 0 if hit else self._misses + 1
            if not self._probing:  # it was called on its merits
                self._probe_budget = 0
        self._probing = False


def _follow(estimate: float, timing: float) -> float:
    """A timing can be far too long by accident. An estimate of 0 is no estimate."""
    if not estimate:
        return timing
    return estimate + constants.COST_RATE * (
        min(timing, constants.MAX_COST_RISE * estimate) - estimate
    )
