"""Checks on values that users pass in. Each returns the value as a plain Python type."""

import math
import re
from collections.abc import Collection, Iterable
from numbers import Integral, Real

from draftline.errors import UsageError


def whole(name: str, value: object, low: int, high: float = math.inf) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high:
        return int(value)
    span = f"of {low} or more" if high == math.inf else f"from {low} to {high}"
    raise UsageError(f"{name} must be a whole number {span}, not {value!r:.60}")


def number(name: str, value: object, low: float, high: float) -> float:
    if (
        isinstance(value, Real)
        and not isinstance(value, bool)
        and value <= high
        and not value < low
    ):
        return float(value)
    raise UsageError(f"{name} must be a number from {low:g} to {high:g}, not {value!r:.60}")


def size(name: str, value: object) -> int:
    """Bytes, as a number or as text such as 512MB or 1.5GiB."""
    parts = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", str(value).lower())
    if parts and not isinstance(value, bool):
        number, prefix, binary = parts.groups()
        scale = (1024 if binary else 1000) ** " kmgt".index(prefix or " ")
        if count := int(float(number) * scale):
            return count
    raise UsageError(f"{name} must be a number of bytes or a size such as 4GB, not {value!r:.60}")


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    raise UsageError(f"{name} must be one of {', '.join(choices)}, not {value!r:.60}")


def token_ids(name: str, value: object, vocab_size: int) -> list[int]:
    if not isinstance(value, Iterable) or isinstance(value, bytes | dict | set):
        raise UsageError(f"{name} must be text or a list of token ids, not {type(value).__name__}")
    tokens = list(value)
    if set(map(type, tokens)) == {int} and min(tokens) >= 0 and max(tokens) < vocab_size:
        return tokens  # the usual case, without a Python call for each token
    return [whole(f"a token id in {name}", token, 0, vocab_size - 1) for token in tokens]
