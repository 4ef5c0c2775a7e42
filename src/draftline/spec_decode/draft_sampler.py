"""The part of drafting that exactness rests on. All in `planner/` is heuristic, and cannot change
the output as long as it gets its draws and its tree from here.

Under the coupled verifier the output never depends on the draft. Under the rejection verifier it
follows the target's distribution on three conditions: whether to draw is decided before the draw,
every draw is verified, and no token that was merely picked is put to the ratio test.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from draftline.sampling.arrays import Array, stack, top_probabilities
from draftline.sampling.logits_processors import softmax
from draftline.sampling.sampler import Sampler
from draftline.sampling.verifiers import CoupledVerifier, Draw
from draftline.spec_decode.protocol import Path, Pick
from draftline.spec_decode.tree import ROOT, DraftTree


class Sampled(NamedTuple):
    """What one row of a drafter's logits gives."""

    top: list[Pick]
    """The likeliest tokens. Any of them may be added to the tree, or left out."""
    draw: Draw | None = None
    """If there is one, its token is pinned."""


class DraftSampler:
    """For one request and one step."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._draws: dict[Path, list[Draw]] = {}
        self.pinned: set[Path] = set()
        """The paths that end in a drawn token, or lead to one. The tree must hold them all."""

    def sample(
        self, logits: Sequence[Array], paths: Sequence[Path], top_k: int, max_pinned: int
    ) -> list[Sampled]:
        """Puts a drafter's logits through the request's logits processors and noise."""
        sampler, verifier = self._sampler, self._sampler.verifier
        scores = sampler.processors.apply(stack(logits), paths)
        if isinstance(verifier, CoupledVerifier):
            # With the noise known, what is left to chance is the draft's error in the logits, so
            # confidence is taken on their scale and not the temperature's.
            scores = verifier.perturb(scores, sampler.positions(paths))
            return list(map(Sampled, _top(scores, sampler.params.temperature or 1, top_k)))
        results = []
        for path, row, top in zip(paths, scores, _top(scores, 1, top_k), strict=True):
            pinned, draw = self.pinned | {path[: depth + 1] for depth in range(len(path))}, None
            if len(pinned) < max_pinned:  # there is room for whichever token comes
                draw = verifier.draw(softmax(row))
                self._draws.setdefault(path, []).append(draw)
                self.pinned = pinned | {(*path, draw.token)}
            results.append(Sampled(top, draw))
        return results

    def tree(self, root_token: int, chosen: Iterable[tuple[Path, str]]) -> DraftTree:
        """`chosen` gives paths, parents first, each with the name of its drafter."""
        tree = DraftTree(root_token)
        nodes: dict[Path, int] = {(): ROOT}
        for path, source in chosen:
            nodes[path] = tree.add(nodes[path[:-1]], path[-1], source)
        assert self.pinned <= nodes.keys(), "a drawn token was dropped"
        for path, draws in self._draws.items():
            tree.draws[nodes[path]] = draws
        return tree


def _top(scores: Array, scale: float, count: int) -> list[list[Pick]]:
    rows = top_probabilities(scores, max(scale, 1e-10), count)
    return [[Pick(*pair) for pair in row] for row in rows]
