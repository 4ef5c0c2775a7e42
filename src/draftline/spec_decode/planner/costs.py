"""What target passes and drafters cost on this machine, learned from the work itself."""

import math
from dataclasses import dataclass

import numpy as np

from draftline.spec_decode.planner import constants

MAX_ROWS = 32
"""The largest pass whose cost is learned for itself. Larger ones follow the usual curve."""

_ROWS = np.arange(1, MAX_ROWS + 1)
_DEPTH = np.log(np.minimum(_ROWS, 6))  # from there on, attention grows no faster than the rest
_GAPS = _ROWS[None, :] - _ROWS[:, None]
# Between large sizes that are close, the noise in their costs is as large as the difference.
_TELLING = (_GAPS > 0) & (np.minimum(_ROWS // 4, MAX_ROWS - _ROWS)[:, None] <= _GAPS)
_ALIKE = np.exp(-0.5 * (np.log(_ROWS[None, :] / _ROWS[:, None]) / 0.8) ** 2)


def _usual(tokens: np.ndarray | int, free_tokens: float) -> np.ndarray:
    """Before any timing, in logs: bound by memory up to `free_tokens`, and by arithmetic after."""
    usual: np.ndarray = np.log1p((tokens / free_tokens) ** 3) / 3
    return usual


# The way from a curve with its knee at five rows to one that is bound by arithmetic throughout.
_KNEE = np.log(_ROWS / 5) - _usual(_ROWS, 5)


def _spread(
    together: float, knee: float, smooth: float, apart: float, context: float
) -> np.ndarray:
    """A covariance from the deviations of all sizes, of the knee, of neighbouring sizes, and of
    each alone."""
    spread = np.diag(np.array([apart] * MAX_ROWS + [context] * 2, float) ** 2)
    spread[:-2, :-2] += together**2 + knee**2 * np.outer(_KNEE, _KNEE) + smooth**2 * _ALIKE
    return spread


_PRIOR_SPREAD = _spread(10, 0.5, 0.15, 0.06, 0.15)
_DRIFT = _spread(0.02, 0.012, 0.004, 0.002, 0.001)  # for each pass
_AFTER_JUMP = _spread(0.05, 0.05, 0, 0, 0)
_NOISE = 0.06


class PassCosts:
    """A Kalman filter on the log of a pass's time for each number of rows, plus two terms for
    context: what it adds to any pass, and what it adds as rows grow.

    One timing says something about every size, and most about its neighbours, so the curve needs
    no calibration run and follows the machine's load. Sizes that have not been tried lately are
    priced a little low, so that they get tried again.
    """

    def __init__(self, free_tokens: float) -> None:
        self._free_rows = free_tokens
        # Beyond these, each row costs what a token of plain decoding does, so no draft can pay.
        further = np.arange(MAX_ROWS + 1, 3 * free_tokens)
        self._further = np.exp(_usual(further, free_tokens) - _usual(MAX_ROWS, free_tokens))
        self._mean = np.append(_usual(_ROWS, free_tokens), [0.1 * bool(constants.CONTEXT_STD)] * 2)
        self._spread = _spread(
            10, 0.5 * constants.KNEE, 0.15 * constants.SMOOTH, 0.06, constants.CONTEXT_STD
        )
        self._drift = _spread(
            0.02,
            0.012 * constants.KNEE,
            0.004 * constants.SMOOTH,
            0.002,
            constants.CONTEXT_STD / 150,
        )
        self._depth = np.log(np.minimum(_ROWS, constants.DEPTH))
        self._timings = 0
        self._priced_reach = 0.0
        self._last_plain = (0, 0.0)  # when, and the estimate for one row then
        self._reprice()

    @property
    def needs_plain_pass(self) -> bool:
        """Timings of one size cannot tell a slower machine from drafts that have stopped paying,
        so a pass with no draft is timed after a large change, and once in a long while."""
        when, estimate = self._last_plain
        return (
            self._timings - when > constants.PLAIN_PASS_EVERY
            or abs(self._mean[0] - estimate) > constants.PLAIN_PASS_AFTER
        )

    def one_token_seconds(self, context: int) -> float:
        return math.exp(self._mean[0] + self._mean[-2] * _reach(context))

    def set_context(self, context: int) -> None:
        """`relative` and `marginal` are to hold after about this many cached rows."""
        if abs(_reach(context) - self._priced_reach) > 0.03:
            self._priced_reach = _reach(context)
            self._reprice()

    def observe(self, tokens: int, context: int, seconds: float, plain: bool) -> None:
        size, span = min(tokens, MAX_ROWS) - 1, _reach(context)
        mean, spread = self._mean, self._spread
        spread += self._drift
        deep = span * self._depth[size]
        link = spread[size] + span * spread[-2] + deep * spread[-1]
        variance = link[size] + span * link[-2] + deep * link[-1] + _NOISE**2
        surprise = math.log(max(seconds, 1e-9)) - mean[size] - span * mean[-2] - deep * mean[-1]
        if tokens > MAX_ROWS:
            surprise -= _usual(tokens, self._free_rows) - _usual(MAX_ROWS, self._free_rows)
        if abs(surprise) > (limit := 3 * math.sqrt(variance)):
            # A stall or a jump in load. It moves the whole curve, and puts the knee in doubt.
            spread += _AFTER_JUMP * constants.JUMP
            mean[:MAX_ROWS] += constants.JUMP * (surprise - math.copysign(limit, surprise)) / 4
            surprise = math.copysign(limit, surprise)
        gain = link / variance
        mean += gain * surprise
        spread -= gain[:, None] * link
        self._timings += 1
        if plain or self._timings == 1:
            self._last_plain = self._timings, mean[0]
        if self._timings < 32 or self._timings % 4 == 0:
            self._reprice()

    def _reprice(self) -> None:
        variances = self._spread.diagonal()[:MAX_ROWS]
        doubt = np.sqrt(np.minimum(variances - variances.min(), 0.1))
        deep = self._priced_reach * self._mean[-1] * self._depth
        costs = np.exp(self._mean[:MAX_ROWS] - self._mean[0] + deep - doubt * constants.OPTIMISM)
        costs = np.maximum.accumulate(costs) + constants.MIN_SLOPE * (_ROWS - 1)
        slopes = np.where(
            _TELLING if constants.TELLING else _GAPS > 0,
            (costs - costs[:, None]) / np.maximum(_GAPS, 1),
            np.inf,
        )
        costs = np.append(
            costs,
            costs[-1] * self._further + constants.MIN_SLOPE * np.arange(1, len(self._further) + 1),
        )
        self.relative: list[float] = costs.tolist()
        """By the number of rows after the first, the cost of a pass in one-row passes."""
        further = np.diff(costs[MAX_ROWS - 1 :], append=np.inf)
        self.marginal: list[float] = [*slopes.min(axis=1)[:-1].tolist(), *further.tolist()]
        """And the lowest average cost of further rows from there."""


def _reach(context: int) -> float:
    return math.log1p(context / 2048)


@dataclass
class DrafterCost:
    """In one-row target passes, a unit that stays true when the load changes."""

    call: float = 0
    prefill: float = 0  # for each token of a backlog
    timed: bool = False

    def of(self, paths: int) -> float:
        return self.call * (1 + constants.FURTHER_PATH * (paths - 1))

    def observe(self, paths: int, backlog: int, cost: float) -> None:
        if backlog > 8:
            self.prefill = _follow(self.prefill, max(cost - self.of(paths), cost / 4) / backlog)
        else:
            call = cost / (1 + constants.FURTHER_PATH * (paths + backlog - 1))
            self.call = _follow(self.call, call) if self.timed else call
            self.timed = True


def _follow(old: float, new: float) -> float:
    """Falls faster than it rises, since a timing can be too long by accident but not too short."""
    return (
        old + (min(new, 3 * old) - old) * (constants.RISE if new > old else constants.FALL)
        if old
        else new
    )
