"""How a drafter has done lately, and when one that does not seem to pay gets another try."""

from collections import deque
from collections.abc import Iterable

from draftline.spec_decode.planner import constants


class TrackRecord:
    def __init__(self) -> None:
        self._probabilities = deque(
            [0.4, 0.7, 0.95], maxlen=constants.HISTORY
        )  # hopeful until it has been heard
        self._misses = 0
        self._savings = 0.0
        self._probe_steps = 0
        self._probing = False

    def probabilities(self) -> list[float]:
        """Samples of the chance that its best token will have. A run of misses caps them, since
        calibration alone takes about a hundred steps to give up on a confident drafter."""
        cap = constants.MISS_DECAY**self._misses
        return [min(probability, cap) for probability in self._probabilities]

    def observe_probabilities(self, probabilities: Iterable[float]) -> None:
        self._probabilities += probabilities

    def probe(self, cost: float) -> bool:
        """Whether to call it anyway. Catching up is most of a probe's cost, so a probe goes on
        while the drafter is right, on credit."""
        if not self._probe_steps and self._savings >= cost:
            self._probe_steps = constants.PROBE_STEPS
        self._probing = self._probe_steps > 0
        if self._probing:
            self._probe_steps -= 1
            self._savings -= cost
        return self._probing

    def observe_step(self, time: float, hit: bool | None) -> None:
        """`hit` is whether it offered the next token, or None if it was not asked."""
        self._savings += constants.PROBE_SHARE * time
        if hit is not None:
            self._misses = 0 if hit else self._misses + 1
            if not self._probing:  # asked on its merits
                self._savings, self._probe_steps = min(self._savings, 0), 0
            elif self._misses > 1:
                self._probe_steps = 0
        self._probing = False
