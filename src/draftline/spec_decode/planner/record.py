"""How a drafter has done lately, and when one that does not seem to pay gets another try."""

from collections import deque
from collections.abc import Iterable

_PROBE_SHARE = 0.012  # of decoding time
_PROBE_STEPS = 16  # enough to win back the calibration's trust


class TrackRecord:
    def __init__(self) -> None:
        self._chances = deque([0.4, 0.7, 0.95], maxlen=24)  # hopeful until it has been heard
        self._misses = 0
        self._savings = 0.0
        self._probe_steps = 0
        self._probing = False

    def probabilities(self) -> list[float]:
        """Samples of the chance that its best token will have. A run of misses caps them, since
        calibration alone takes about a hundred steps to give up on a confident drafter."""
        cap = 0.8**self._misses
        return [min(chance, cap) for chance in self._chances]

    def hear_chances(self, probabilities: Iterable[float]) -> None:
        self._chances += probabilities

    def probe(self, cost: float) -> bool:
        """Whether to call it anyway. Catching up is most of a probe's cost, so a probe goes on
        while the drafter is right, on credit."""
        if not self._probe_steps and self._savings >= cost:
            self._probe_steps = _PROBE_STEPS
        self._probing = self._probe_steps > 0
        if self._probing:
            self._probe_steps -= 1
            self._savings -= cost
        return self._probing

    def hear_step(self, time: float, hit: bool | None) -> None:
        """`hit` is whether it offered the next token, or None if it was not asked."""
        self._savings += _PROBE_SHARE * time
        if hit is not None:
            self._misses = 0 if hit else self._misses + 1
            if not self._probing:  # asked on its merits
                self._savings, self._probe_steps = min(self._savings, 0), 0
            elif self._misses > 1:
                self._probe_steps = 0
        self._probing = False
