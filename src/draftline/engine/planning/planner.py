"""Drafts only as much as pays.

Time is counted in one-row target passes. At the current pace of `pace` tokens in such a unit, a
row or a drafter's call is taken if the tokens that it is expected to add are more than its time
would give anyway. The empty draft is always a choice, and that is why it is never slower.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from operator import truediv

from draftline.backends.model import ModelInfo
from draftline.decoding.tree import DraftTree
from draftline.decoding.verifiers import Coupled
from draftline.drafters.model import ModelDrafter
from draftline.drafters.protocol import Drafter
from draftline.engine.guard import GuardedSession
from draftline.engine.planning.calibration import Calibration
from draftline.engine.planning.candidates import Candidates, Node
from draftline.engine.planning.costs import MAX_ROWS, DrafterCost, PassCosts
from draftline.engine.planning.record import TrackRecord
from draftline.engine.request import Request

_FREE = 0.01  # a call that costs less than this is made without weighing it
_EXPECTED_TOKENS = 64  # an answer is expected to go on for this many more than it has so far

# These were set by replay. Speed is flat to about 2% around them.
_LOOKAHEAD = 1.7  # a good token also opens the way to those after it
_OVERLAP = 0.8  # how much of what one drafter is sure of leaves nothing for another to find
_LOCALITY = 0.5  # how far the pace moves towards what the present step promises
_PACE_MEMORY = 0.97  # for each step


@dataclass
class _Regime:
    """What is learned separately for each kind of sampling, since acceptance depends on it."""

    calibration: Calibration = field(default_factory=Calibration)
    records: dict[int, TrackRecord] = field(default_factory=lambda: defaultdict(TrackRecord))
    tokens: float = 2  # in a typical recent step
    time: float = 1

    @property
    def pace(self) -> float:
        """A little above plain decoding's at least, so that a draft has to win by a margin."""
        return max(self.tokens / self.time, 1.05)


class Planner:
    def __init__(
        self, target: ModelInfo, drafters: Sequence[Drafter], clock: Callable[[], float]
    ) -> None:
        self._target, self._drafters, self._clock = target, drafters, clock
        self._passes = PassCosts(target.free_rows)
        self._costs: dict[int, DrafterCost] = defaultdict(DrafterCost)
        self._regimes: dict[tuple[int, bool], _Regime] = defaultdict(_Regime)
        self._upfront = 0.0  # time in this step that says nothing about the pace

    def draft(
        self, request: Request, sessions: Sequence[GuardedSession]
    ) -> tuple[Candidates, DraftTree]:
        regime = self._regime(request)
        candidates = Candidates(request, sessions, regime.calibration)
        if self._passes.needs_plain_pass:
            return candidates, candidates.tree(())
        self._estimate_untimed()
        order = sorted(range(len(sessions)), key=lambda drafter: self._costs[drafter].call)
        while self._grow(candidates, regime, order):
            pass
        return candidates, candidates.tree(self._best_draft(candidates, regime))

    def hear_pass(self, rows: int, context: int, seconds: float) -> None:
        self._passes.observe(rows, context, seconds)

    def hear_step(self, candidates: Candidates, tokens: Sequence[int], seconds: float) -> None:
        candidates.learn(tokens)
        regime, unit = self._regime(candidates.request), self._unit(candidates)
        time, self._upfront = max(seconds / unit - self._upfront, 1), 0
        regime.tokens += (len(tokens) - regime.tokens) * (1 - _PACE_MEMORY)
        regime.time += (min(time, MAX_ROWS) - regime.time) * (1 - _PACE_MEMORY)
        root = candidates.root
        for drafter in range(len(candidates.sessions)):
            hit = tokens[0] in root.offers.get(drafter, ()) if drafter in root.asked else None
            regime.records[drafter].hear_step(time, hit)

    def _regime(self, request: Request) -> _Regime:
        heat = min(math.ceil(2 * request.options.temperature), 4)
        return self._regimes[heat, isinstance(request.verifier, Coupled)]

    def _unit(self, candidates: Candidates) -> float:
        return self._passes.one_row_seconds(len(candidates.request.tokens))

    def _estimate_untimed(self) -> None:
        """A draft model is priced from its size until it has run, so one that is too large never
        has to."""
        for index, drafter in enumerate(self._drafters):
            if index not in self._costs and isinstance(drafter, ModelDrafter):
                info, row = drafter.model.info, self._passes.relative[-1] / MAX_ROWS
                self._costs[index] = DrafterCost(
                    call=info.pass_bytes / self._target.pass_bytes,
                    reading=row * info.parameters / self._target.parameters,
                )

    def _grow(self, candidates: Candidates, regime: _Regime, order: Sequence[int]) -> bool:
        """Makes one call to the cheapest drafter that is worth one, if any is."""
        ranked, prices = candidates.ranked(), self._passes.next_row
        pace = self._pace(regime, ranked)
        chosen: list[Node] = []
        for node in ranked:
            if not node.pinned and node.value <= pace * prices[len(chosen)]:
                break
            chosen.append(node)
        # What a new node has to beat: the price of another row, or the node that it would replace.
        bar = pace * prices[len(chosen)]
        if chosen and not chosen[-1].pinned:
            bar = min(bar, chosen[-1].value)

        for drafter in order:
            nodes = candidates.unasked(drafter, chosen)
            if nodes and (
                nodes := self._worth_asking(candidates, regime, drafter, nodes, pace, bar)
            ):
                self._ask(candidates, regime, drafter, nodes)
                return True
        return False

    def _worth_asking(
        self,
        candidates: Candidates,
        regime: _Regime,
        drafter: int,
        nodes: list[Node],
        pace: float,
        bar: float,
    ) -> list[Node]:
        cost, root, request = self._costs[drafter], candidates.root, candidates.request
        catching_up = candidates.sessions[drafter].backlog * cost.reading
        if cost.call + catching_up < _FREE:
            return [node for node in nodes if node.value > bar or node is root]

        chances = regime.records[drafter].chances()
        gains = {}
        for node in nodes:
            if node.value > bar:
                gain = _gain(node, chances, bar)
                if gain > pace * cost.call * cost.FURTHER_PATH:
                    gains[node] = gain
        # A drafter that reads the text has to pass through every node above those.
        needed = {it for node in gains for it in node.lineage() if drafter not in it.asked}
        # Catching up serves every call still to come, at about two calls a step.
        ahead = min(request.remaining, _EXPECTED_TOKENS + request.generated)
        calls = max(2 * ahead / regime.tokens, 1)
        if gains and sum(gains.values()) > pace * (cost.of(len(needed)) + catching_up / calls):
            return [node for node in nodes if node in needed]
        if nodes[0] is root and regime.records[drafter].probe(cost.call + catching_up):
            return [root]
        return []

    def _ask(
        self, candidates: Candidates, regime: _Regime, drafter: int, nodes: list[Node]
    ) -> None:
        backlog, start = candidates.sessions[drafter].backlog, self._clock()
        chances = candidates.ask(drafter, nodes, most_pinned=MAX_ROWS - 1)
        regime.records[drafter].hear_chances(chances[:2])
        time, cost = (self._clock() - start) / self._unit(candidates), self._costs[drafter]
        cost.observe(len(nodes), backlog, time)
        if backlog > MAX_ROWS:
            self._upfront += time

    def _pace(self, regime: _Regime, ranked: Sequence[Node]) -> float:
        """Easy text comes in stretches. When this step promises more than the recent pace, so does
        the next, and a token is worth less time."""
        tokens = accumulate((node.value for node in ranked), initial=1.0)
        promised = max(map(truediv, tokens, self._passes.relative))
        return regime.pace + _LOCALITY * max(promised - regime.pace, 0)

    def _best_draft(self, candidates: Candidates, regime: _Regime) -> list[Node]:
        ranked, costs = candidates.ranked()[: MAX_ROWS - 1], self._passes.relative
        pace = self._pace(regime, ranked)
        tokens = [0, *accumulate(node.value for node in ranked)]
        sizes = range(candidates.pinned, len(tokens))
        return ranked[: max(sizes, key=lambda size: tokens[size] - pace * costs[size])]


def _gain(node: Node, chances: Sequence[float], bar: float) -> float:
    """The tokens that asking at `node` should add beyond `bar`, judged by the drafter's recent
    chances. Where another drafter has a guess already, it can confirm or replace that."""
    known = max((child.chance for child in node.children.values()), default=0)
    after = (known + (1 - known) * chance * (1 - _OVERLAP * known) for chance in chances)
    expected = sum(max(node.value * it - bar, 0) for it in after) / len(chances)
    return _LOOKAHEAD * (expected - max(node.value * known - bar, 0))
