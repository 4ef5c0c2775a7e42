"""The two lossless verifiers. Each decides the token at nodes of a draft tree, where the scores
are and without waiting for them. A draft is accepted if the token is among the node's children."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from draftline.sampling.arrays import Array, library_of, stack, to_device_of
from draftline.sampling.logits_processors import Distribution, Scores, softmax
from draftline.sampling.noise import GumbelNoise


@dataclass(frozen=True, slots=True)
class Draw:
    """A token that was sampled, and the distribution that it was sampled from."""

    token: int
    draft: Distribution


class CoupledVerifier:
    """Gumbel coupling (Daliri et al. 2024): the token is the argmax of the scores plus noise that
    the drafter sees too. It never looks at the draft. Greedy decoding is the case with no noise."""

    def __init__(self, noise: GumbelNoise | None) -> None:
        self._noise = noise

    def perturb(self, scores: Scores, positions: Sequence[int]) -> Scores:
        if self._noise is None:
            return scores
        return scores + stack([self._noise.at(position, scores) for position in positions])

    def decide(
        self, scores: Scores, positions: Sequence[int], draws: Sequence[Sequence[Draw]]
    ) -> Array:
        if self._noise is not None:
            self._noise.forget_before(min(positions))
        return self.perturb(scores, positions).argmax(-1)


class RejectionVerifier:
    """Rejection sampling (Leviathan et al. 2022; Chen et al. 2023).

    The result follows the target's distribution provided that every draw is passed in, in the
    order drawn. Picked children need no trial of their own: trying each with draft probability 1
    comes to the same as sampling the residual and seeing whether it lands on one.
    """

    def __init__(self, random: np.random.Generator) -> None:
        self._random = random

    def draw(self, draft: Distribution) -> Draw:
        return Draw(int(self._sample(draft)), draft)

    def decide(
        self, scores: Scores, positions: Sequence[int], draws: Sequence[Sequence[Draw]]
    ) -> Array:
        return stack(
            [
                self._try(softmax(row), row_draws)
                for row, row_draws in zip(scores, draws, strict=True)
            ]
        )

    def _try(self, target: Distribution, draws: Sequence[Draw]) -> Array:
        if not draws:
            return self._sample(target)
        xp, token, draft = library_of(target), draws[0].token, to_device_of(target, draws[0].draft)
        accepted = self._random.random() * draft[token] < target[token]
        residual = xp.clip(target - draft, 0, None)
        mass = residual.sum()  # it is 0 only if a rejection would come from rounding
        residual = xp.where(mass > 0, residual / xp.clip(mass, 1e-300, None), target)
        return xp.where(accepted, token, self._try(residual, draws[1:]))

    def _sample(self, distribution: Distribution) -> Array:
        mass = distribution.cumsum(0)
        return (mass < (1 - self._random.random()) * mass[-1]).sum()


Verifier = CoupledVerifier | RejectionVerifier
