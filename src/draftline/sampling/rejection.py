"""Rejection sampling (Leviathan et al. 2022; Chen et al. 2023).

The output follows the target's distribution if every token that is drawn for a position is put to
the ratio test there, in the order drawn, and no other is. So the sampler keeps each draw until the
text reaches its position or leaves its path, whether or not the planner puts it in the draft.

A token that a drafter merely picked needs no test: trying it with draft probability 1 comes to the
same as sampling the residual and seeing whether it lands on that token.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftline._loops import DraftTree
from draftline.sampling.logits import Rows
from draftline.sampling.sampler import Sampler

Distribution = NDArray[np.float64]


class Draw(NamedTuple):
    token: int
    draft: Distribution
    """The distribution that it was sampled from."""


class RejectionSampler(Sampler):
    def __init__(self, *arguments: Any, random: np.random.Generator, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._random = random
        self._draws: dict[tuple[int, ...], dict[int, Draw]] = {}  # by path, then by drafter

    def propose(
        self, tree: DraftTree, source: int, nodes: Sequence[int], rows: Rows, trust: float = 1
    ) -> None:
        for row, node in enumerate(nodes):
            draws = self._draws.setdefault(path := tree.path(node), {})
            if source not in draws and len(draft := self.distribution(rows, row, path)):
                draws[source] = self._draw(draft)
            if draw := draws.get(source):
                # Even an unlikely draw is accepted about half of the time.
                chance = trust * (0.5 + 0.49 * draw.draft[draw.token])
                tree.propose(source, node, [(draw.token, chance)])

    def commit(self, token: int) -> None:
        super().commit(token)
        self._draws = {
            path[1:]: draws for path, draws in self._draws.items() if path[:1] == (token,)
        }

    def _decide(self, logits: Rows, row: int) -> int:
        target = self.distribution(logits, row)
        return self._test(target, self._draws.get((), {}).values()) if len(target) else -1

    def _test(self, target: Distribution, draws: Iterable[Draw]) -> int:
        for token, draft in draws:
            if self._random.random() * draft[token] < target[token]:
                return token
            residual = np.maximum(target - draft, 0)
            if (mass := residual.sum()) > 0:  # else the rejection came from rounding
                target = residual / mass
        return self._draw(target).token

    def _draw(self, distribution: Distribution) -> Draw:
        mass = distribution.cumsum()
        return Draw(int(mass.searchsorted((1 - self._random.random()) * mass[-1])), distribution)
