"""Typed reading of the values in a config.json, or in what a format has in its place."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import UnionType
from typing import Any

from draftline.errors import ModelError, UnsupportedError


@dataclass(frozen=True)
class Config:
    """A null counts as absent. A value with no default is required."""

    model: str
    values: Mapping[str, Any]
    name: str = "config.json"

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def with_values(self, values: Mapping[str, Any]) -> "Config":
        return replace(self, values=values)

    def updated(self, values: Mapping[str, Any]) -> "Config":
        return self.with_values({**self.values, **values})

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None, *, lowest: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or not lowest <= value < 2**31:
            raise self.invalid(key, f"a whole number of {lowest} or more")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.invalid(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise self.invalid(key, "true or false")
        return bool(value)

    def section(self, key: str) -> "Config":
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.invalid(key, "an object")
        return self.with_values(value)

    def entries(
        self, key: str, count: int | None, kind: type | UnionType, default: Any = None
    ) -> list[Any]:
        values = self.get(key, default)
        if not isinstance(values, list) or count not in (None, len(values)):
            raise self.invalid(key, "a list" if count is None else f"a list of {count} entries")
        if not all(isinstance(value, kind) for value in values):
            raise self.invalid(key, f"a list of {getattr(kind, '__name__', kind)}")
        return values

    def invalid(self, key: str, expected: str) -> ModelError:
        return ModelError(
            f"{key} in the {self.name} of {self.model} is {self.get(key, 'missing')!r:.80}; "
            f"it must be {expected}"
        )

    def unsupported(self, key: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self.model} sets {key} to {self.values[key]!r:.80}, which changes the arithmetic "
            "and is not implemented on the native back end"
        )
