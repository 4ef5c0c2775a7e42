"""Log-probabilities, taken from the model's logits before any processor."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftline._loops import log_sum_exp


class TokenLogprob(NamedTuple):
    """One generated token's natural log-probability."""

    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...]
    """The likeliest tokens in its place, as (token id, logprob), best first."""


def logprob_of(token: int, logits: NDArray[np.float32], top: int) -> TokenLogprob:
    normaliser, top = log_sum_exp(logits), min(top, len(logits))
    leaders = np.flatnonzero(logits >= np.partition(logits, -top)[-top]).tolist() if top else []
    leaders.sort(key=lambda leader: -logits[leader])
    return TokenLogprob(
        token,
        float(logits[token]) - normaliser,
        tuple((leader, float(logits[leader]) - normaliser) for leader in leaders[:top]),
    )
