"""Logit rules: a pure function of the logits and the tokens on the way to them."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from draftline.decoding.options import Options

Scores = NDArray[np.float32]
"""[vocabulary] Logits after the rules, with minus infinity for a token that is ruled out."""

Distribution = NDArray[np.float64]

_COLDEST = 1e-10  # keeps logits finite when divided; no two float32 logits are this close


class LogitRules:
    """In order: bias, repetition, frequency and presence penalties, temperature, top-k, top-p and
    min-p. The repetition penalty counts the prompt, as in transformers; the other two do not, as
    in OpenAI's API."""

    def __init__(self, options: Options, prompt: Sequence[int]) -> None:
        self._options = options
        biases = options.logit_bias or {}
        self._biased = _indices(biases)
        self._biases = np.array(list(biases.values()), np.float32)
        self._seen = set(prompt)
        self._counts: Counter[int] = Counter()

    def commit(self, token: int) -> None:
        self._seen.add(token)
        self._counts[token] += 1

    def apply(self, logits: NDArray[np.float32], path: Sequence[int] = ()) -> Scores:
        """The scores after the committed tokens and then `path`. `logits` is left as it is."""
        options = self._options
        scores: Scores = logits
        if self._biased.size:
            scores = scores.copy()
            scores[self._biased] += self._biases
        if options.repetition_penalty != 1:
            scores, seen = scores.copy(), _indices(self._seen.union(path))
            penalty = options.repetition_penalty
            scores[seen] = np.where(
                scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty
            )
        if options.frequency_penalty or options.presence_penalty:
            scores, counts = scores.copy(), self._counts + Counter(path)
            times = np.fromiter(counts.values(), np.float32, len(counts))
            scores[_indices(counts)] -= times * options.frequency_penalty + options.presence_penalty
        if options.temperature == 0:
            return scores
        scores = scores - float(scores.max())
        scores /= max(options.temperature, _COLDEST)
        if (floor := self._floor(scores)) > -np.inf:
            scores[scores < floor] = -np.inf
        return scores

    def _floor(self, scores: Scores) -> float:
        """The lowest score that the filters keep, given that the highest is 0. Ties all stay."""
        options, floor, kept = self._options, -np.inf, scores
        if options.top_k is not None and options.top_k < len(scores):
            floor = float(np.partition(scores, -options.top_k)[-options.top_k])
            kept = scores[scores >= floor]
        if options.top_p < 1:
            falling = np.sort(kept)[::-1]
            mass = np.cumsum(np.exp(falling), dtype=np.float64)
            floor = float(falling[np.searchsorted(mass, options.top_p * mass[-1])])
        if options.min_p > 0:
            floor = max(floor, float(np.log(options.min_p)))
        return floor


def softmax(scores: Scores) -> Distribution:
    weights: Distribution = np.exp(scores - scores.max()).astype(np.float64)
    weights /= weights.sum()
    return weights


def _indices(tokens: Collection[int]) -> NDArray[np.intp]:
    return np.fromiter(tokens, np.intp, len(tokens))
