"""Rotary position frequencies. They are fixed at load, so none depends on the current length."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftline.checkpoint.config import Config
from draftline.models.spec import Rope

_Floats = NDArray[np.float64]


def read_rope(
    config: Config,
    head_dim: int,
    parameters: Mapping[str, Any] | None = None,
    *,
    theta_key: str = "rope_theta",
    partial: bool = False,
    aliases: Mapping[str, str] | None = None,
) -> Rope:
    """From `parameters`, else from the config's `rope_parameters` or its older `rope_scaling`.

    `partial` lets it rotate part of each head. `aliases` are a family's own names for RoPE types.
    """
    rope = _parameters(config, parameters, theta_key)
    context_length = config.count("max_position_embeddings")
    rope_type, share = (
        str(rope.get("rope_type", "default")),
        rope.number("partial_rotary_factor", 1),
    )
    width = head_dim if rope_type == "proportional" else int(head_dim * share)
    if width != head_dim and not partial:
        raise rope.unsupported("partial_rotary_factor")
    if width % 2 or not 0 < width <= head_dim:
        raise rope.invalid("partial_rotary_factor", "a share of a head that is whole pairs")

    theta = rope.number("rope_theta", 10_000)
    if theta <= 1:
        raise rope.invalid("rope_theta", "above 1")
    frequencies = theta ** -(np.arange(0, width, 2, dtype=np.float64) / width)
    trained = "original_max_position_embeddings"
    trained_length = config.count(trained, rope.count(trained, context_length))
    scale = 1.0
    match (aliases or {}).get(rope_type, rope_type):
        case "default":
            pass
        case "linear":
            frequencies /= rope.number("factor")
        case "proportional":  # the slower pairs of a whole head's stand still
            frequencies /= rope.number("factor", 1)
            frequencies[int(share * head_dim // 2) :] = 0
        case "llama3":
            low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            turns = trained_length * frequencies / (2 * math.pi)
            frequencies = _stretch(frequencies, rope.number("factor"), 1 - _ramp(turns, low, high))
        case "yarn":
            factor = rope.number("factor", context_length / trained_length)
            stretched = _yarn_share(rope, theta, width, trained_length)
            frequencies = _stretch(frequencies, factor, stretched)
            scale = _yarn_scale(rope, factor)
            context_length = max(context_length, int(trained_length * factor))
        case "longrope":
            # transformers changes every frequency once a text passes the trained length. Here the
            # longest context that is allowed decides, for texts of any length.
            longest = min(config.count("max_context", context_length), context_length)
            is_long = longest > trained_length and "long_factor" in rope
            key = "long_factor" if is_long else "short_factor"
            factors = np.array(rope.entries(key, width // 2, int | float))
            if not (factors > 0).all():
                raise rope.invalid(key, "positive numbers")
            frequencies /= factors
            factor = max(rope.number("factor", context_length / trained_length), 1)
            growth = math.log(factor, max(trained_length, 2))
            scale = rope.number("attention_factor", math.sqrt(1 + growth))
            context_length = context_length if is_long else min(context_length, trained_length)
        case _:
            raise rope.unsupported("rope_type")
    return Rope(tuple(frequencies.tolist()), scale, context_length)


def _parameters(config: Config, given: Mapping[str, Any] | None, theta_key: str) -> Config:
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    given = config.section(key).values if given is None else given
    if any(isinstance(value, dict) for value in given.values()):
        raise config.unsupported(key)
    inherited = {
        "rope_theta": config.get(theta_key),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "rope_type": given.get("type"),
    }
    return config.with_values(inherited).updated(given)


def _ramp(values: _Floats, low: float, high: float) -> _Floats:
    return np.clip((values - low) / (high - low or 1e-3), 0, 1)


def _stretch(frequencies: _Floats, factor: float, share: _Floats) -> _Floats:
    """Slows each frequency by `factor` where its share is 1, and leaves it where that is 0."""
    return frequencies * (1 - share + share / factor)


def _yarn_share(rope: Config, theta: float, head_dim: int, trained_length: int) -> _Floats:
    def pair_with(turns: float) -> float:
        return head_dim / 2 * math.log(trained_length / (2 * math.pi * turns), theta)

    low = pair_with(rope.number("beta_fast", 32))
    high = pair_with(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    return _ramp(np.arange(head_dim // 2, dtype=np.float64), max(low, 0), min(high, head_dim - 1))


def _yarn_scale(rope: Config, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    default = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        default = (1 + growth * rope.number("mscale")) / (
            1 + growth * rope.number("mscale_all_dim")
        )
    return rope.number("attention_factor", default) * rope.number("attn_factor", 1)
