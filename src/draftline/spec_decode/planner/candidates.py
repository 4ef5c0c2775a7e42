"""All that the drafters have proposed in one step, as a tree from which a draft is chosen."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from heapq import nlargest
from operator import attrgetter
from typing import Any, NamedTuple

from draftline.sampling.sampler import Sampler
from draftline.spec_decode.draft_sampler import DraftSampler, Sampled
from draftline.spec_decode.guard import GuardedSession
from draftline.spec_decode.planner import constants
from draftline.spec_decode.planner.calibration import Calibration, LogOdds, log_odds_of
from draftline.spec_decode.protocol import Path, Pick
from draftline.spec_decode.tree import DraftTree

RANK = attrgetter("pinned", "path_probability")


class DraftRequest(NamedTuple):
    """A request, as a policy sees it in one step."""

    sampler: Sampler
    sessions: Mapping[int, GuardedSession]
    """Its drafters, by numbers that are the same for every request."""
    last_token: int
    remaining: int
    """The most tokens that it may still generate."""
    supports_trees: bool


@dataclass(slots=True, eq=False)
class Node:
    path: Path
    parent: "Node | None" = None
    source: int = 0  # the drafter that is surest of it
    accept_probability: float = 1  # given that its parent is accepted
    path_probability: float = 1  # that its whole path is: the tokens that it is expected to add
    pinned: bool = False  # as in DraftSampler.pinned
    queried: set[int] = field(default_factory=set)
    proposals: dict[int, LogOdds] = field(default_factory=dict)
    children: dict[int, "Node"] = field(default_factory=dict)

    def with_ancestors(self) -> Iterator["Node"]:
        node: Node | None = self
        while node:
            yield node
            node = node.parent

    def is_favoured_by(self, drafter: int) -> bool:
        """Whether that drafter gave it better odds than all the tokens that it did not propose."""
        assert self.parent
        return self.parent.proposals.get(drafter, {}).get(self.path[-1], 0) > 0

    def update_descendants(self) -> None:
        for child in self.children.values():
            child.path_probability = self.path_probability * child.accept_probability
            child.update_descendants()


class Candidates:
    def __init__(self, request: DraftRequest, calibration: Calibration) -> None:
        self.request, self.sessions = request, request.sessions
        self._calibration, self._sampler = calibration, DraftSampler(request.sampler)
        self.root = Node((), pinned=True)
        self._nodes: list[Node] = []

    @property
    def pinned(self) -> int:
        return len(self._sampler.pinned)

    def ranked(self) -> list[Node]:
        """Pinned nodes, then the rest by path probability. Any number from the front are a tree."""
        nodes = self._nodes
        if not self.request.supports_trees:
            node, chain = self.root, set()
            while node.children:
                node = max(node.children.values(), key=RANK)
                chain.add(node)
            nodes = [node for node in nodes if node.pinned or node in chain]
        return sorted(nodes, key=RANK, reverse=True)

    def unqueried(self, drafter: int, nodes: Iterable[Node]) -> list[Node]:
        """Of the root and `nodes`, those where the drafter could still add a token of use."""
        if drafter not in self.sessions or self.sessions[drafter].failed:
            return []
        max_depth = self.request.remaining - 2
        return [
            node
            for node in (self.root, *nodes)
            if drafter not in node.queried and len(node.path) <= max_depth
        ]

    def has_block_of(self, drafter: int) -> bool:
        """Whether that is a block drafter which has already made this step's block."""
        return drafter in self.root.queried and self.sessions[drafter].drafter.block_size > 0

    def query(
        self, drafter: int, nodes: Sequence[Node], max_pinned: int, floor: float = 0
    ) -> list[float]:
        """Adds the drafter's proposals under `nodes`, but for those that are less confident than
        `floor`. Returns its best probability at each."""
        grammar = self.request.sampler.grammar
        proposed: Sequence[Any] = [[] for _ in nodes]
        if not (grammar and grammar.overtime.is_spent):
            proposed = self.sessions[drafter].propose([node.path for node in nodes])
        proposals = dict(zip(nodes, proposed, strict=True))
        logits = {node: row for node, row in proposals.items() if not isinstance(row, list)}
        if logits:
            paths = [node.path for node in logits]
            sampled = self._sampler.sample([*logits.values()], paths, constants.TOP_K, max_pinned)
            proposals |= zip(logits, map(self._picks, logits, sampled), strict=True)
        best = []
        for node, picks in proposals.items():
            node.queried.add(drafter)
            if grammar and picks and node not in logits:
                allowed = grammar.allowed(node.path)
                picks = [pick for pick in picks if allowed[pick.token]]
            if floor:
                picks = [pick for pick in picks if pick.confidence >= floor]
            if picks := nlargest(constants.TOP_K, picks, key=attrgetter("confidence")):
                self._add_proposal(node, drafter, log_odds_of(picks))
            children = (node.children[token] for token, _ in picks)
            best.append(max((child.accept_probability for child in children), default=0))
        return best

    def tree(self, chosen: Iterable[Node]) -> DraftTree:
        """`chosen` lists parents before their children, and holds every pinned node."""
        paths = ((node.path, self._credit(node)) for node in chosen)
        return self._sampler.tree(self.request.last_token, paths)

    def learn(self, tokens: Sequence[int]) -> None:
        """The committed tokens calibrate every proposal along their path, verified or not."""
        node: Node | None = self.root
        for token in tokens:
            if node is None or not node.proposals:
                return
            self._calibration.learn(node.proposals, token)
            node = node.children.get(token)

    def _credit(self, node: Node) -> str:
        assert node.parent
        for index, proposal in node.parent.proposals.items():
            drafter = self.sessions[index].drafter
            if drafter.credited_first and node.path[-1] in proposal:
                return drafter.name
        return self.sessions[node.source].drafter.name

    def _picks(self, node: Node, sampled: Sampled) -> list[Pick]:
        top, draw = sampled
        if draw is None:
            return top
        for ancestor in self._child(node, draw.token).with_ancestors():
            ancestor.pinned = True
        floor, slope = constants.DRAWN_CONFIDENCE
        confidence = floor + slope * float(draw.draft[draw.token])
        others = (
            Pick(token, (1 - confidence) * share) for token, share in top if token != draw.token
        )
        return [Pick(draw.token, confidence), *others]

    def _child(self, node: Node, token: int) -> Node:
        if token not in node.children:
            node.children[token] = Node((*node.path, token), node)
            self._nodes.append(node.children[token])
        return node.children[token]

    def _add_proposal(self, node: Node, drafter: int, proposal: LogOdds) -> None:
        node.proposals[drafter] = proposal
        for token, probability in self._calibration.probabilities(node.proposals).items():
            child = self._child(node, token)
            child.accept_probability = probability
            surest = node.proposals.get(child.source, {}).get(token, -math.inf)
            if token in proposal and proposal[token] > surest:
                child.source = drafter
        node.update_descendants()
