"""Everything that the drafters have offered in one step, as a tree from which a draft is chosen."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from heapq import nlargest
from operator import attrgetter

from draftline.engine.request import Request
from draftline.sampling.arrays import Array, stack, top_probabilities
from draftline.sampling.logits_processors import Scores, softmax
from draftline.sampling.verifiers import CoupledVerifier, Draw, RejectionVerifier
from draftline.spec_decode.drafters.prediction import PredictionDrafter
from draftline.spec_decode.guard import GuardedSession
from draftline.spec_decode.planner.calibration import Calibration, Offer, offer_of
from draftline.spec_decode.protocol import Path, Pick
from draftline.spec_decode.tree import ROOT, DraftTree

_WIDTH = 4  # the most alternatives taken from one proposal
RANK = attrgetter("pinned", "value")

Sessions = Mapping[int, GuardedSession]
"""A request's drafters, by numbers that are the same for every request."""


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
    def __init__(self, request: Request, sessions: Sessions, calibration: Calibration) -> None:
        self.request, self.sessions, self._calibration = request, sessions, calibration
        self.root = Node((), pinned=True)
        self._nodes: list[Node] = []
        self.pinned = 0

    def ranked(self) -> list[Node]:
        """Pinned nodes, then the rest by value. Any number from the front make a tree."""
        nodes = self._nodes
        if self.request.chains_only:
            node, chain = self.root, set()
            while node.children:
                node = max(node.children.values(), key=RANK)
                chain.add(node)
            nodes = [node for node in nodes if node.pinned or node in chain]
        return sorted(nodes, key=RANK, reverse=True)

    def unasked(self, drafter: int, nodes: Iterable[Node]) -> list[Node]:
        """Of the root and `nodes`, those where the drafter could still add a token of use."""
        if drafter not in self.sessions or self.sessions[drafter].failed:
            return []
        deepest = self.request.remaining - 2
        return [
            node
            for node in (self.root, *nodes)
            if drafter not in node.asked and len(node.path) <= deepest
        ]

    def ask(self, drafter: int, nodes: Sequence[Node], max_pinned: int) -> list[float]:
        """Adds the drafter's proposals under `nodes`. Returns its best chance at each."""
        proposals = self.sessions[drafter].propose([node.path for node in nodes])
        proposed = dict(zip(nodes, proposals, strict=True))
        logits = {node: it for node, it in proposed.items() if not isinstance(it, list)}
        proposed |= zip(logits, self._picks(logits, max_pinned) if logits else (), strict=True)
        best = []
        for node, proposal in proposed.items():
            node.asked.add(drafter)
            if self.request.grammar and proposal and node not in logits:
                allowed = self.request.grammar.allowed(node.path)
                proposal = [pick for pick in proposal if allowed[pick.token]]
            picks = nlargest(_WIDTH, proposal, key=attrgetter("confidence"))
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
            rows[node] = tree.add(rows[node.parent], node.path[-1], self._credit(node))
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

    def _credit(self, node: Node) -> str:
        """A prediction is credited with all that it offered, since users are told how it did."""
        assert node.parent
        for drafter, offer in node.parent.offers.items():
            if self.sessions[drafter].name == PredictionDrafter.name and node.path[-1] in offer:
                return PredictionDrafter.name
        return self.sessions[node.source].name

    def _picks(self, logits: dict[Node, Array], max_pinned: int) -> list[list[Pick]]:
        request, verifier = self.request, self.request.verifier
        scores = request.rules.apply(stack([*logits.values()]), [node.path for node in logits])
        if isinstance(verifier, CoupledVerifier):
            # With the noise known, what remains in doubt is the draft's error in the logits, so
            # confidence is taken on their scale and not the temperature's.
            scores = verifier.perturb(scores, [request.generated + len(it.path) for it in logits])
            return _leaders(scores, request.options.temperature or 1)
        rows = zip(logits, scores, _leaders(scores, 1), strict=True)
        return [self._draw(verifier, *row, max_pinned) for row in rows]

    def _draw(
        self,
        verifier: RejectionVerifier,
        node: Node,
        scores: Array,
        leaders: list[Pick],
        max_pinned: int,
    ) -> list[Pick]:
        # Whether to draw is settled before the draw, since what is drawn must be verified.
        if self.pinned + sum(not it.pinned for it in node.lineage()) >= max_pinned:
            return leaders
        draw = verifier.draw(softmax(scores))
        node.draws.append(draw)
        for above in self._child(node, draw.token).lineage():
            self.pinned += not above.pinned
            above.pinned = True
        sure = 0.5 + 0.49 * float(draw.draft[draw.token])
        others = [it for it in leaders if it.token != draw.token]
        return [Pick(draw.token, sure), *(Pick(it, (1 - sure) * share) for it, share in others)]

    def _child(self, node: Node, token: int) -> Node:
        if token not in node.children:
            node.children[token] = Node((*node.path, token), node)
            self._nodes.append(node.children[token])
        return node.children[token]

    def _offer(self, node: Node, drafter: int, offer: Offer) -> None:
        node.offers[drafter] = offer
        for token, chance in self._calibration.probabilities(node.offers).items():
            child = self._child(node, token)
            child.chance = chance
            if token in offer and offer[token] > node.offers.get(child.source, {}).get(token, -99):
                child.source = drafter
        node.revalue()


def _leaders(scores: Scores, scale: float) -> list[list[Pick]]:
    return [
        [Pick(*it) for it in row] for row in top_probabilities(scores, max(scale, 1e-10), _WIDTH)
    ]
