"""Rotary position frequencies. They are fixed at load, so no row depends on the current length."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from draftline.backends.native.settings import Settings

_Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Rope:
    frequencies: list[float]  # radians a position, for each pair in a head
    scale: float  # on cos and sin
    context_length: int


def read_rope(config: Settings, head_dim: int, context_length: int) -> Rope:
    """Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    given = config.get(key, {})
    if not isinstance(given, dict):
        raise config.invalid(key, "an object")
    if any(isinstance(value, dict) for value in given.values()):
        raise config.unsupported(key)
    inherited = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    rope = Settings(config.model, inherited | {"rope_type": given.get("type")} | given)
    if rope.get("partial_rotary_factor", 1) != 1:
        raise rope.unsupported("partial_rotary_factor")

    theta = rope.number("rope_theta", 10_000)
    if theta <= 1:
        raise rope.invalid("rope_theta", "above 1")
    frequencies = theta ** -(np.arange(0, head_dim, 2, dtype=np.float64) / head_dim)
    trained = "original_max_position_embeddings"
    trained_length = config.count(trained, rope.count(trained, context_length))
    scale = 1.0
    match rope.get("rope_type", "default"):
        case "default":
            pass
        case "linear":
            frequencies /= rope.number("factor")
        case "llama3":
            low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            turns = trained_length * frequencies / (2 * math.pi)
            frequencies = _stretch(frequencies, rope.number("factor"), 1 - _ramp(turns, low, high))
        case "yarn":
            factor = rope.number("factor", context_length / trained_length)
            stretched = _yarn_share(rope, theta, head_dim, trained_length)
            frequencies = _stretch(frequencies, factor, stretched)
            scale = _yarn_scale(rope, factor)
            context_length = max(context_length, int(trained_length * factor))
        case _:
            raise rope.unsupported("rope_type", "the known types are linear, llama3 and yarn")
    return Rope(frequencies.tolist(), scale, context_length)


def _ramp(values: _Floats, low: float, high: float) -> _Floats:
    return np.clip((values - low) / (high - low or 1e-3), 0, 1)


def _stretch(frequencies: _Floats, factor: float, share: _Floats) -> _Floats:
    """Slows each frequency by `factor` where its share is 1, and leaves it where that is 0."""
    return frequencies * (1 - share + share / factor)


def _yarn_share(rope: Settings, theta: float, head_dim: int, trained_length: int) -> _Floats:
    def pair_turning(turns: float) -> float:
        return head_dim / 2 * math.log(trained_length / (2 * math.pi * turns), theta)

    low = pair_turning(rope.number("beta_fast", 32))
    high = pair_turning(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    return _ramp(np.arange(head_dim // 2, dtype=np.float64), max(low, 0), min(high, head_dim - 1))


def _yarn_scale(rope: Settings, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    default = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        default = (1 + growth * rope.number("mscale")) / (
            1 + growth * rope.number("mscale_all_dim")
        )
    return rope.number("attention_factor", default)
