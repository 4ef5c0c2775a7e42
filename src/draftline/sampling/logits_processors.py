"""Logits processors: a pure function of the logits and the tokens on the way to them."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import TypeAlias

import numpy as np

from draftline.sampling.arrays import Array, library_of, row_max, stack, to_device_of, top_values
from draftline.sampling.params import SamplingParams

Scores: TypeAlias = Array
"""[rows, vocabulary] float32 logits after the processors. Minus infinity masks a token."""

Distribution: TypeAlias = Array
"""[vocabulary] float64"""

_COLDEST = 1e-10  # keeps logits finite when divided; no two float32 logits are this close


class LogitsProcessors:
    """In order: bias, repetition, frequency and presence penalties, grammar, temperature, top-k,
    top-p and min-p. The repetition penalty counts the prompt, as in transformers; the other two do
    not, as in OpenAI's API."""

    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int] | Array,
        allowed: Callable[[Sequence[int]], Array] | None = None,
        eos_ids: Sequence[int] = (),
    ) -> None:
        """Only which tokens are in `prompt` matters, and an int64 array of them is not copied.
        `allowed` gives a mask of the tokens that may follow a path. Without one, `eos_ids` are
        masked until there are `min_tokens`."""
        self._params, self._allowed = params, allowed
        self._prompt = np.asarray(prompt if params.repetition_penalty != 1 else (), np.int64)
        self._answer, self._eos_ids = Counter[int](), list(eos_ids)

    def commit(self, token: int) -> None:
        self._answer[token] += 1

    def apply(self, logits: Array, paths: Sequence[Sequence[int]]) -> Scores:
        """Each row's scores after the committed tokens and then its path. `logits` is left as it
        is."""
        params, xp, scores = self._params, library_of(logits), logits
        if params.logit_bias:
            scores, tokens, biases = _columns(scores, params.logit_bias, [()])
            scores[:, tokens] += biases
        if (penalty := params.repetition_penalty) != 1:
            scores, tokens, times = _columns(scores, self._answer, paths)
            prompt = to_device_of(scores, self._prompt)
            old, of_prompt = scores[:, tokens], scores[:, prompt]
            scores[:, tokens] = xp.where(times > 0, _penalised(old, penalty), old)
            scores[:, prompt] = _penalised(of_prompt, penalty)
        if params.frequency_penalty or params.presence_penalty:
            scores, tokens, times = _columns(scores, self._answer, paths)
            presence = xp.sign(times) * params.presence_penalty
            scores[:, tokens] -= times * params.frequency_penalty + presence
        if self._allowed:
            masks = to_device_of(scores, stack([self._allowed(path) for path in paths]))
            scores = xp.where(masks, scores, -math.inf)
        elif params.min_tokens and (lacking := params.min_tokens - self._answer.total()) > 0:
            scores = xp.asarray(scores, copy=True)
            for row, path in zip(scores, paths, strict=True):
                if len(path) < lacking:
                    row[self._eos_ids] = -math.inf
        if params.temperature == 0:
            return scores
        scores = scores - row_max(scores)
        scores /= max(params.temperature, _COLDEST)
        if params.top_k is not None or params.top_p < 1:
            scores = xp.where(scores < self._floor(scores), -math.inf, scores)
        if params.min_p > 0:
            scores = xp.where(scores < math.log(params.min_p), -math.inf, scores)
        return scores

    def _floor(self, scores: Scores) -> Array:
        """The lowest score in each row that top-k and top-p keep. Ties all stay."""
        params, xp, width = self._params, library_of(scores), scores.shape[1]
        best = top_values(scores, min(params.top_k or width, width))
        floor = best[:, -1:]
        if params.top_p == 1:
            return floor
        mass = xp.cumsum(xp.exp(best), axis=-1, dtype=xp.float64)
        ties = (scores >= floor).sum(axis=-1, keepdims=True) - best.shape[1]
        enough = mass >= params.top_p * (mass[:, -1:] + ties * xp.exp(floor))
        return row_max(xp.where(enough, best, floor))


def softmax(scores: Array) -> Distribution:
    xp = library_of(scores)
    weights = xp.asarray(xp.exp(scores - row_max(scores)), dtype=xp.float64)
    return weights / weights.sum()


def _penalised(scores: Scores, penalty: float) -> Scores:
    return library_of(scores).where(scores > 0, scores / penalty, scores * penalty)


def _columns(
    scores: Scores, amounts: Mapping[int, float], paths: Sequence[Sequence[int]]
) -> tuple[Scores, Array, Array]:
    """A copy of `scores` to change, the tokens in `amounts` or on any path, and for each path
    their amounts plus the times that they occur on it."""
    others = {token for path in paths for token in path if token not in amounts}
    tokens = np.fromiter(chain(amounts, others), np.int64, len(amounts) + len(others))
    table = np.zeros((len(paths), len(tokens)), np.float32)
    table[:, : len(amounts)] = np.fromiter(amounts.values(), np.float32, len(amounts))
    for row, path in zip(table, paths, strict=True):
        for token in path:
            row[tokens == token] += 1
    copy = library_of(scores).asarray(scores, copy=True)
    return copy, to_device_of(scores, tokens), to_device_of(scores, table)
