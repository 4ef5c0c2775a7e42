"""Log-probabilities, taken from the model's logits before any processor."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class TokenLogprob(NamedTuple):
    """One generated token's natural log-probability."""

    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...]
    """The likeliest tokens in its place, as (token id, logprob), best first."""


def logprob_of(token: int, logits: NDArray[np.float32], top: int) -> TokenLogprob:
    largest = logits.max()
    normaliser = float(largest) + float(np.log(np.exp(logits - largest).sum(dtype=np.float64)))
    top = min(top, len(logits))
    leaders = np.flatnonzero(logits >= np.partition(logits, -top)[-top]).tolist() if top else []
    leaders.sort(key=lambda leader: -logits[leader])
    return TokenLogprob(
        token,
        float(logits[token]) - normaliser,
        tuple((leader, float(logits[leader]) - normaliser) for leader in leaders[:top]),
    )
