"""Lets the maths run where the logits are: on NumPy arrays, or on tensors that stay on a GPU.

The two libraries agree on most of what is needed, and this module covers the rest. It never
imports PyTorch, since a tensor can only come from someone who has. Of these functions only
`to_host` and `top_probabilities` wait for a device.
"""

import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = Any
"""A NumPy array or a PyTorch tensor."""


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def library_of(array: Array) -> Any:
    return sys.modules["torch"] if is_tensor(array) else np


def to_host(array: Array) -> NDArray[Any]:
    return np.asarray(array.cpu() if is_tensor(array) else array)


def to_device(array: Array, device: Any) -> Array:
    if is_tensor(array):
        return array.to(device)
    tensor = sys.modules["torch"].from_numpy(array if array.flags.writeable else array.copy())
    if device.type != "cuda":
        return tensor.to(device)
    # A copy from memory that is not pinned may wait for all the work that is queued.
    return tensor.pin_memory().to(device, non_blocking=True)


def to_device_of(other: Array, array: Array) -> Array:
    """`array`, moved to where `other` is."""
    return to_device(array, other.device) if is_tensor(other) else to_host(array)


def stack(rows: Sequence[Array]) -> Array:
    if len(rows) == 1:
        return rows[0][None]
    return library_of(rows[0]).stack([to_device_of(rows[0], row) for row in rows])


def row_max(rows: Array) -> Array:
    """The largest value in each row, as a column."""
    return library_of(rows).amax(rows, axis=-1, keepdims=True)


def top_values(rows: Array, count: int) -> Array:
    """The `count` largest values in each row, largest first."""
    if is_tensor(rows):
        return rows.topk(count).values
    if count < rows.shape[-1]:
        rows = np.partition(rows, -count)[..., -count:]
    return np.sort(rows)[..., ::-1]


def top_probabilities(rows: Array, scale: float, count: int) -> list[list[tuple[int, float]]]:
    """Up to `count` places in each row, with their shares of softmax(scale * row). The far tail
    is left out, which on a CPU saves most of the work. A row with no finite maximum has none."""
    tail = 8
    if is_tensor(rows):
        shares, places = ((rows - row_max(rows)) * scale).softmax(-1).topk(min(count, len(rows[0])))
        lists = zip(*stack([places.double(), shares.double()]).tolist(), strict=True)
        return [
            [
                (int(place), share)
                for place, share in zip(row_places, row_shares, strict=True)
                if share > row_shares[0] * np.exp(-tail)
            ]
            for row_places, row_shares in lists
        ]
    found: list[list[tuple[int, float]]] = []
    for row in rows:
        top = row.max()
        if not np.isfinite(top):
            found.append([])
            continue
        places = np.flatnonzero(row >= top - tail / scale)
        shares = np.exp((row[places] - top) * scale)
        shares /= shares.sum()
        if len(places) > count:
            best = np.argpartition(shares, -count)[-count:]
            places, shares = places[best], shares[best]
        found.append(list(zip(places.tolist(), shares.tolist(), strict=True)))
    return found
