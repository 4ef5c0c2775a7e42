"""Everything that the drafters have offered in one step, as a tree from which a draft is chosen."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from heapq import nlargest
from operator import attrgetter

import numpy as np

from draftline.decoding.rules import Scores, softmax
from draftline.decoding.tree import ROOT, DraftTree, Draw
from draftline.decoding.verifiers import Coupled
from draftline.drafters.protocol import Path, Pick
from draftline.engine.guard import Checked, GuardedSession
from draftline.engine.planning.calibration import Calibration, Offer, offer_of
from draftline.engine.request import Request

_WIDTH = 4  # the most alternatives taken from one proposal


@dataclass(slots=True, eq=False)
class Node:
    path: Path
    parent: "Node | None" = None
    source: int = 0  # the drafter that is surest of it
    chance: float = 1  # of being accepted once its parent is
    value: float = 1  # the chance that its whole path is: the tokens that it is expected to add
    pinned: bool = False  # drawn, or above a drawn token, and so bound to be verified
    asked: set[int] = field(default_factory=set)
    offers: dict[int, Offer] = field(default_factory=dict)
    draws: list[Draw] = field(default_factory=list)
    children: dict[int, "Node"] = field(default_factory=dict)

    def lineage(self) -> Iterator["Node"]:
        node: Node | None = self
        while node:
            yield node
            node = node.parent

    def revalue(self) -> None:
        for child in self.children.values():
            child.value = self.value * child.chance
            child.revalue()


class Candidates:
    def __init__(
        self, request: Request, sessions: Sequence[GuardedSession], calibration: Calibration
    ) -> None:
        self.request, self.sessions, self._calibration = request, sessions, calibration
        self.root = Node((), pinned=True)
        self._nodes: list[Node] = []
        self.pinned = 0

    def ranked(self) -> list[Node]:
        """Pinned nodes, then the rest by value. Any number from the front make a tree."""
        return sorted(self._nodes, key=attrgetter("pinned", "value"), reverse=True)

    def unasked(self, drafter: int, nodes: Iterable[Node]) -> list[Node]:
        """Of the root and `nodes`, those where the drafter could still add a token of use."""
        if self.sessions[drafter].failed:
            return []
        deepest = self.request.remaining - 2
        return [
            node
            for node in (self.root, *nodes)
            if drafter not in node.asked and len(node.path) <= deepest
        ]

    def ask(self, drafter: int, nodes: Sequence[Node], most_pinned: int) -> list[float]:
        """Adds the drafter's proposals under `nodes`. Returns its best chance at each."""
        proposals = self.sessions[drafter].propose([node.path for node in nodes])
        best = []
        for node, proposal in zip(nodes, proposals, strict=True):
            node.asked.add(drafter)
            picks = self._picks(node, proposal, most_pinned)
            if picks:
                self._offer(node, drafter, offer_of(picks))
            best.append(max((node.children[token].chance for token, _ in picks), default=0))
        return best

    def tree(self, chosen: Iterable[Node]) -> DraftTree:
        """`chosen` lists parents before their children, and holds every pinned node."""
        tree, rows = DraftTree(self.request.tokens[-1]), {self.root: ROOT}
        tree.draws[ROOT] = self.root.draws
        for node in chosen:
            assert node.parent
            rows[node] = tree.add(rows[node.parent], node.path[-1], self.sessions[node.source].name)
            tree.draws[rows[node]] = node.draws
        assert sum(node.pinned for node in rows) == 1 + self.pinned, "a drawn token was dropped"
        return tree

    def learn(self, tokens: Sequence[int]) -> None:
        """The committed tokens judge every offer along their path, verified or not."""
        node: Node | None = self.root
        for token in tokens:
            if node is None or not node.offers:
                return
            self._calibration.learn(node.offers, token)
            node = node.children.get(token)

    def _picks(self, node: Node, proposal: Checked, most_pinned: int) -> list[Pick]:
        if isinstance(proposal, list):
            return nlargest(_WIDTH, proposal, key=attrgetter("confidence"))
        request, verifier = self.request, self.request.verifier
        scores = request.rules.apply(proposal, node.path)
        if isinstance(verifier, Coupled):
            # With the noise known, what remains in doubt is the draft's error in the logits, so
            # confidence is taken on their scale and not the temperature's.
            scores = verifier.perturb(scores, request.generated + len(node.path))
            return _leaders(scores, request.options.temperature or 1)
        # Whether to draw is settled before the draw, since what is drawn must be verified.
        if self.pinned + sum(not it.pinned for it in node.lineage()) >= most_pinned:
            return _leaders(scores, 1)
        draw = verifier.draw(softmax(scores))
        node.draws.append(draw)
        for above in self._child(node, draw.token).lineage():
            self.pinned += not above.pinned
            above.pinned = True
        sure = 0.5 + 0.49 * float(draw.draft[draw.token])
        others = [it for it in _leaders(scores, 1) if it.token != draw.token]
        return [Pick(draw.token, sure), *(Pick(it, (1 - sure) * share) for it, share in others)]

    def _child(self, node: Node, token: int) -> Node:
        if token not in node.children:
            node.children[token] = Node((*node.path, token), node)
            self._nodes.append(node.children[token])
        return node.children[token]

    def _offer(self, node: Node, drafter: int, offer: Offer) -> None:
        node.offers[drafter] = offer
        for token, chance in self._calibration.chances(node.offers).items():
            child = self._child(node, token)
            child.chance = chance
            if token in offer and offer[token] > node.offers.get(child.source, {}).get(token, -99):
                child.source = drafter
        node.revalue()


def _leaders(scores: Scores, scale: float) -> list[Pick]:
    """The likeliest tokens of softmax(scale * scores), leaving out the far tail for speed."""
    scale = max(scale, 1e-10)
    top = scores.max()
    tokens = np.flatnonzero(scores >= top - 8 / scale)
    weights = np.exp((scores[tokens] - top) * scale)
    weights /= weights.sum()
    if len(tokens) > _WIDTH:
        best = np.argpartition(weights, -_WIDTH)[-_WIDTH:]
        tokens, weights = tokens[best], weights[best]
    return list(map(Pick, tokens.tolist(), weights.tolist()))
