"""The two lossless verifiers. Each decides the token at one node of a draft tree. The draft is
accepted if that token is among the node's children."""

from collections.abc import Sequence

import numpy as np

from draftline.decoding.noise import Noise
from draftline.decoding.rules import Distribution, Scores, softmax
from draftline.decoding.tree import Draw


class Coupled:
    """Gumbel coupling (Daliri et al. 2024): the token is the argmax of the scores plus noise that
    the drafter sees too. It never looks at the draft. Greedy decoding is the case with no noise."""

    def __init__(self, noise: Noise | None) -> None:
        self._noise = noise

    def perturb(self, scores: Scores, position: int) -> Scores:
        return scores if self._noise is None else scores + self._noise.at(position)

    def decide(self, scores: Scores, position: int, draws: Sequence[Draw]) -> int:
        token = int(self.perturb(scores, position).argmax())
        if self._noise is not None:
            self._noise.forget(position)
        return token


class Rejection:
    """Rejection sampling (Leviathan et al. 2022; Chen et al. 2023).

    The result follows the target's distribution provided that every draw is passed in, in the
    order drawn. Picked children need no trial of their own: trying each with draft probability 1
    comes to the same as sampling the residual and seeing whether it lands on one.
    """

    def __init__(self, random: np.random.Generator) -> None:
        self._random = random

    def draw(self, draft: Distribution) -> Draw:
        return Draw(self._sample(draft), draft)

    def decide(self, scores: Scores, position: int, draws: Sequence[Draw]) -> int:
        target = softmax(scores)
        for draw in draws:
            if self._random.random() * draw.draft[draw.token] < target[draw.token]:
                return draw.token
            residual = np.maximum(target - draw.draft, 0)
            if (mass := residual.sum()) > 0:  # it is 0 only if the rejection came from rounding
                target = residual / mass
        return self._sample(target)

    def _sample(self, distribution: Distribution) -> int:
        mass = np.cumsum(distribution)
        return int(np.searchsorted(mass, (1 - self._random.random()) * mass[-1]))


Verifier = Coupled | Rejection
