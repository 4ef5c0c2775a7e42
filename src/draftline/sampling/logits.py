"""Brings logits from wherever a model left them to the native loops. It never imports PyTorch."""

import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = Any
"""A NumPy array or a PyTorch tensor."""

Picks: TypeAlias = list[tuple[int, float]]
"""Tokens with their probabilities."""

Rows: TypeAlias = NDArray[np.float32] | tuple[Array, Array] | list[Picks]
"""Rows of logits, perhaps with their peaks; or for each row its likeliest tokens alone."""

_TOKENS_FROM_DEVICE = 32


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def to_host(array: Array) -> NDArray[Any]:
    return np.asarray(array.cpu() if is_tensor(array) else array)


def draft_rows(logits: Array) -> Rows:
    """Returns enough of each row to draft from. A device sends only its best few tokens."""
    if isinstance(logits, (tuple, np.ndarray, list)):
        return logits
    shares, tokens = logits.softmax(-1).topk(min(_TOKENS_FROM_DEVICE, logits.shape[1]))
    both = sys.modules["torch"].stack([tokens.float(), shares], -1).tolist()
    return [[(int(token), share) for token, share in row] for row in both]
