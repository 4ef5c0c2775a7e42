"""What a target pass costs on this machine, by its number of tokens, learned as the engine runs."""

import math

import numpy as np
from numpy.typing import NDArray

from draftline.backends.model import ModelInfo
from draftline.spec_decode.planner import constants
from draftline.spec_decode.planner.constants import MAX_TOKENS

_Floats = NDArray[np.float64]

_SIZES = np.arange(1.0, MAX_TOKENS + 1)
_GAPS = _SIZES[None, :] - _SIZES[:, None]


def _roofline(tokens: _Floats | float, free_tokens: float) -> _Floats:
    """In logs: bound by memory up to `free_tokens`, and by arithmetic after."""
    return np.asarray(np.log1p((tokens / free_tokens) ** 3) / 3)


# From a curve with its knee at five tokens to one that is bound by arithmetic throughout.
_KNEE = np.log(_SIZES / 5) - _roofline(_SIZES, 5)


class PassCosts:
    """A Kalman filter on the log of a pass's time at each size.

    One timing says something about every size, and most about its neighbours. So the curve needs
    no calibration run, and follows the machine's load and the length of the context.
    """

    relative: list[float]
    """By the number of tokens after the first, the cost of a pass in one-token passes."""
    marginal: list[float]
    """By the same, the lowest average cost of further tokens from there."""
    one_token_seconds: float
    needs_plain_pass: bool

    def __init__(self, target: ModelInfo) -> None:
        self._target = target
        knee, distances = np.outer(_KNEE, _KNEE), np.log(_SIZES[None, :] / _SIZES[:, None])
        shape = constants.KNEE_STD**2 * knee + constants.OWN_STD**2 * np.eye(MAX_TOKENS)
        shape += constants.SMOOTH_STD**2 * np.exp(-0.5 * (distances / constants.SMOOTH_WIDTH) ** 2)
        self._mean, self._covariance = self._prior(_SIZES), constants.LEVEL_STD**2 + shape
        self._drift = constants.LEVEL_DRIFT**2 + constants.SHAPE_DRIFT**2 * shape
        self._jump = constants.JUMP_STD**2 * (1 + knee)
        spans = np.minimum(_SIZES * constants.MIN_SPAN // 1, MAX_TOKENS - _SIZES)
        self._far_enough = np.maximum(spans, 1)[:, None] <= _GAPS
        # Past three times the knee, a token costs what one of plain decoding does: no draft pays.
        self._larger = np.exp(self._beyond(np.arange(MAX_TOKENS + 1.0, 3 * target.free_tokens)))
        self._timings, self._unfiltered = 0, list[tuple[int, float, bool]]()
        self._last_plain = (0, 0.0)  # when, and the level then
        self._reprice()

    def observe(self, tokens: int, seconds: float) -> None:
        self._unfiltered.append((tokens, seconds, tokens == 1 or self.needs_plain_pass))
        expected = self.one_token_seconds * self.relative[min(tokens, MAX_TOKENS) - 1]
        is_urgent = self._timings < MAX_TOKENS or self.needs_plain_pass or seconds > 1.5 * expected
        if is_urgent or len(self._unfiltered) >= constants.REPRICE_EVERY:
            for timing in self._unfiltered:
                self._filter(*timing)
            self._unfiltered.clear()
            self._reprice()

    def _filter(self, tokens: int, seconds: float, plain: bool) -> None:
        """`plain` is whether the pass had no draft on purpose."""
        size, mean, covariance = min(tokens, MAX_TOKENS) - 1, self._mean, self._covariance
        covariance += self._drift
        cross_covariance = covariance[size].copy()
        variance = cross_covariance[size] + constants.TIMING_STD**2
        innovation = math.log(max(seconds, 1e-9)) - mean[size]
        if tokens > MAX_TOKENS:
            innovation -= self._beyond(tokens)
        if abs(innovation) > (limit := constants.OUTLIER_STDS * math.sqrt(variance)):
            clipped = math.copysign(limit, innovation)
            covariance += self._jump
            mean += constants.JUMP_SHARE * (innovation - clipped)
            innovation = clipped
        gain = cross_covariance / variance
        mean += gain * innovation
        covariance -= gain[:, None] * cross_covariance
        self._timings += 1
        if plain or self._timings == 1:
            self._last_plain = self._timings, mean[0]

    def _prior(self, tokens: _Floats | float) -> _Floats:
        """Each token brings in more experts, here as if it chose them at random."""
        target, density = self._target, self._target.expert_density
        more_experts = 1 - (1 - density) ** tokens - density
        traffic = 1 + more_experts * target.expert_bytes / target.pass_bytes
        return np.asarray(np.log(traffic) + _roofline(tokens / traffic, target.free_tokens))

    def _beyond(self, tokens: _Floats | float) -> _Floats:
        """The log of a larger pass's cost, against that of the largest that is learned."""
        return self._prior(tokens) - self._prior(MAX_TOKENS)

    def _reprice(self) -> None:
        (when, level), self.one_token_seconds = self._last_plain, math.exp(self._mean[0])
        is_stale = self._timings - when > constants.PLAIN_PASS_EVERY
        has_moved = abs(self._mean[0] - level) > constants.PLAIN_PASS_AFTER
        self.needs_plain_pass = bool(is_stale or has_moved)
        variances = self._covariance.diagonal()
        deviations = np.minimum(np.sqrt(variances - variances.min()), constants.MAX_OPTIMISM_STD)
        costs = np.exp(self._mean - self._mean[0] - constants.OPTIMISM * deviations)
        costs = np.maximum.accumulate(costs)
        costs = np.append(costs, costs[-1] * self._larger)
        costs += constants.MIN_TOKEN_COST * np.arange(len(costs))
        learned = costs[:MAX_TOKENS]
        slopes = (learned - learned[:, None]) / np.maximum(_GAPS, 1)
        lowest = np.where(self._far_enough, slopes, np.inf).min(axis=1)[:-1]
        self.relative = costs.tolist()
        self.marginal = [*lowest.tolist(), *np.diff(costs[MAX_TOKENS - 1 :]).tolist(), math.inf]
