"""Drafts only as much as pays.

Time is counted in one-row target passes. At the current pace of `pace` tokens in such a unit, a
row or a drafter's call is taken if the tokens that it is expected to add are more than its time
would give anyway. The empty draft is always a choice, so a drafter that does not pay costs little
more than its probes.

The requests of a pass share its rows: their candidates are ranked as one list. Under load the pace
is high and further rows are dear, so drafts shrink by the same rule.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from draftline.backends.model import ModelInfo
from draftline.engine.request import Request
from draftline.sampling.verifiers import CoupledVerifier
from draftline.spec_decode.drafters.network import NetworkDrafter
from draftline.spec_decode.guard import GuardedSession
from draftline.spec_decode.planner.calibration import Calibration
from draftline.spec_decode.planner.candidates import Candidates, Node, Sessions
from draftline.spec_decode.planner.costs import MAX_ROWS, DrafterCost, PassCosts
from draftline.spec_decode.planner.policy import Plan
from draftline.spec_decode.planner.record import TrackRecord
from draftline.spec_decode.planner.step import Pace, Step
from draftline.spec_decode.protocol import Drafter
from draftline.spec_decode.tree import DraftTree

_FREE = 0.01  # a call that costs less than this is made without weighing it
_EXPECTED_TOKENS = 64  # an answer is expected to go on for this many more than it has so far

_LOOKAHEAD = 0.85  # a good token opens the way to this many more, if they cost nothing to draft

# These were set by replay. Speed is flat to about 2% around them.
_OVERLAP = 0.8  # how much of what one drafter is sure of leaves nothing for another to find
_PACE_MEMORY = 0.97  # for each step

_LONGEST_REST = 7  # steps


@dataclass
class _Regime:
    """What is learned separately for each kind of sampling, since acceptance depends on it."""

    calibration: Calibration = field(default_factory=Calibration)
    records: dict[int, TrackRecord] = field(default_factory=lambda: defaultdict(TrackRecord))


@dataclass
class _Rest:
    """Where a pass takes a few milliseconds, even deciding not to draft costs a few percent. So
    while no drafter is worth asking, the planner sits out more and more steps."""

    length: int = 0
    left: int = 0
    resting: bool = False
    batch: object = None

    def continues(self, batch: object) -> bool:
        if batch != self.batch:
            self.batch, self.length, self.left = batch, 0, 0
        self.resting, self.left = self.left > 0, max(self.left - 1, 0)
        return self.resting

    def plan(self, idle: bool) -> None:
        self.left = self.length = min(self.length + 1, _LONGEST_REST) if idle else 0


class _Ask(NamedTuple):
    candidates: Candidates
    nodes: list[Node]
    gain: float = 0  # tokens
    catching_up: float = 0  # this call's share of the time for it


class Planner:
    max_nodes = MAX_ROWS - 1

    def __init__(
        self, target: ModelInfo, drafters: Sequence[Drafter], clock: Callable[[], float]
    ) -> None:
        self._target, self._drafters, self._clock = target, drafters, clock
        self._passes = PassCosts(target.free_tokens)
        self._costs: dict[int, DrafterCost] = defaultdict(DrafterCost)
        self._regimes: dict[tuple[int, bool], _Regime] = defaultdict(_Regime)
        self._paces: dict[tuple[int, tuple[int, bool] | None], Pace] = {}
        self._step: Step | None = None
        self._withheld = False  # drafts, so as to time a plain pass
        self._rest = _Rest()

    def draft(
        self, batch: Sequence[tuple[Request, Sessions]], rows: int, context: int
    ) -> list[Plan]:
        self._passes.expect(context)
        costs, self._step = self._passes.relative[rows - 1 :], None
        if self._rest.continues((rows, *(id(request) for request, _ in batch))):
            return _no_drafts(batch)
        self._withheld = self._passes.needs_plain_pass
        if self._withheld or len(costs) < 2:
            return _no_drafts(batch)
        everyone = [Candidates(*it, self._regimes[_kind(it[0])].calibration) for it in batch]
        load = rows, _kind(batch[0][0]) if rows == 1 else None
        recent = self._paces.setdefault(load, Pace(rows + 1, costs[0]))
        unit, prices = self._passes.one_row_seconds(context), self._passes.next_row[rows - 1 :]
        self._step = step = Step(everyone, rows, unit, recent, costs, prices)
        self._estimate_untimed()
        drafters = {drafter for it in everyone for drafter in it.sessions}
        order = sorted(drafters, key=lambda drafter: self._costs[drafter].call)
        while self._grow(step, order):
            pass
        chosen = step.best_draft()
        return [(it, it.tree(node for node, owner in chosen if owner is it)) for it in everyone]

    def hear_pass(self, rows: int, context: int, seconds: float) -> None:
        if not self._rest.resting or rows > MAX_ROWS:
            self._passes.observe(rows, context, seconds, plain=rows == 1 or self._withheld)
        self._withheld = self._rest.resting = False

    def hear_step(
        self, outcomes: Sequence[tuple[Candidates, Sequence[int]]], seconds: float
    ) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        time, recent = max(seconds / step.unit - step.upfront, step.costs[0]), step.recent
        gained = step.rows + sum(len(tokens) - 1 for _, tokens in outcomes)
        recent.tokens += (gained - recent.tokens) * (1 - _PACE_MEMORY)
        recent.time += (min(time, MAX_ROWS) - recent.time) * (1 - _PACE_MEMORY)
        # Steps of rest count towards the next probe too.
        time *= 1 + self._rest.length
        self._rest.plan(idle=not any(it.root.asked for it, _ in outcomes))
        for candidates, tokens in outcomes:
            candidates.learn(tokens)
            root = candidates.root
            for drafter in candidates.sessions:
                hit = tokens[0] in root.offers.get(drafter, ()) if drafter in root.asked else None
                self._record(candidates, drafter).hear_step(time / len(outcomes), hit)

    def _record(self, candidates: Candidates, drafter: int) -> TrackRecord:
        return self._regimes[_kind(candidates.request)].records[drafter]

    def _estimate_untimed(self) -> None:
        """A draft model is priced from its size until it has run, so one that is too large never
        has to."""
        for index, drafter in enumerate(self._drafters):
            if index not in self._costs and isinstance(drafter, NetworkDrafter):
                info, row = drafter.model.info, self._passes.relative[MAX_ROWS - 1] / MAX_ROWS
                self._costs[index] = DrafterCost(
                    call=info.pass_bytes / self._target.pass_bytes,
                    reading=row * info.parameters / self._target.parameters,
                )

    def _grow(self, step: Step, order: Sequence[int]) -> bool:
        """Makes one call to the cheapest drafter that is worth one, if any is."""
        ranked = step.ranked()
        pace, chosen = step.pace(ranked), list[tuple[Node, Candidates]]()
        for node, owner in ranked:
            if not node.pinned and node.value <= pace * step.prices[len(chosen)]:
                break
            chosen.append((node, owner))
        # What a new node has to beat: the price of another row, or the node that it would replace.
        bar = pace * step.prices[len(chosen)]
        if chosen and not chosen[-1][0].pinned:
            bar = min(bar, chosen[-1][0].value)

        for drafter in order:
            asks = []
            for it in step.everyone:
                if nodes := it.unasked(drafter, (node for node, owner in chosen if owner is it)):
                    asks.append(_Ask(it, nodes))
            batches = all(ask.candidates.sessions[drafter].batches for ask in asks)
            calls = [asks] if batches else [[ask] for ask in asks]
            calls = [self._worth_asking(step, drafter, call, pace, bar) for call in calls if call]
            for call in filter(None, calls):
                self._ask(step, drafter, call)
            if any(calls):
                return True
        return False

    def _worth_asking(
        self, step: Step, drafter: int, asks: list[_Ask], pace: float, bar: float
    ) -> list[_Ask]:
        """What to ask of those that one call would serve."""
        cost, (first, nodes, *_) = self._costs[drafter], asks[0]
        least = cost.call + first.sessions[drafter].backlog * cost.reading
        if least < _FREE:
            asks = [
                _Ask(
                    it,
                    [
                        node
                        for node in nodes
                        if node.value > bar or (node is it.root and step.rows == 1)
                    ],
                )
                for it, nodes, *_ in asks
            ]
            return [ask for ask in asks if ask.nodes]

        asks = [self._weigh(step, drafter, ask, pace, bar) for ask in asks]
        asks = [ask for ask in asks if ask.gain > pace * ask.catching_up]
        time = cost.of(sum(len(ask.nodes) for ask in asks)) + sum(ask.catching_up for ask in asks)
        if asks and sum(ask.gain for ask in asks) > pace * time:
            return asks
        # Under a load that leaves no row for a fair guess, a probe could find nothing of use.
        room = step.rows == 1 or bar < 0.7
        if room and nodes[0] is first.root and self._record(first, drafter).probe(least):
            return [_Ask(first, [first.root])]
        return []

    def _weigh(self, step: Step, drafter: int, ask: _Ask, pace: float, bar: float) -> _Ask:
        cost, request = self._costs[drafter], ask.candidates.request
        probabilities, gains = self._record(ask.candidates, drafter).probabilities(), {}
        worth = 1 + _LOOKAHEAD * max(1 - 1.2 * pace * cost.call, 0)
        for node in ask.nodes:
            if node.value > bar:
                gain = worth * _gain(node, probabilities, bar)
                if gain > pace * cost.call * cost.FURTHER_PATH:
                    gains[node] = gain
        # A drafter that reads the text has to pass through every node above those.
        needed = {it for node in gains for it in node.lineage() if drafter not in it.asked}
        # Catching up serves every call still to come, at about two calls a step.
        ahead = min(request.remaining, _EXPECTED_TOKENS + request.generated)
        calls = max(2 * ahead * step.rows / step.recent.tokens, 1)
        catching_up = ask.candidates.sessions[drafter].backlog * cost.reading / calls
        nodes = [node for node in ask.nodes if node in needed]
        return _Ask(ask.candidates, nodes, sum(gains.values()), catching_up)

    def _ask(self, step: Step, drafter: int, asks: list[_Ask]) -> None:
        sessions = [(it.sessions[drafter], [node.path for node in nodes]) for it, nodes, *_ in asks]
        backlog, start = sum(session.backlog for session, _ in sessions), self._clock()
        if len(asks) > 1:
            GuardedSession.prepare(sessions)
        for candidates, nodes, *_ in asks:
            others = sum(it.pinned for it in step.everyone) - candidates.pinned
            probabilities = candidates.ask(
                drafter, nodes, min(len(step.costs) - others, MAX_ROWS) - 1
            )
            self._record(candidates, drafter).hear_chances(probabilities[:2])
        time = (self._clock() - start) / step.unit
        self._costs[drafter].observe(sum(len(ask.nodes) for ask in asks), backlog, time)
        if backlog > MAX_ROWS:
            step.upfront += time


def _no_drafts(batch: Sequence[tuple[Request, Sessions]]) -> list[Plan]:
    return [(None, DraftTree(request.tokens[-1])) for request, _ in batch]


def _kind(request: Request) -> tuple[int, bool]:
    return min(math.ceil(2 * request.options.temperature), 4), isinstance(
        request.verifier, CoupledVerifier
    )


def _gain(node: Node, probabilities: Sequence[float], bar: float) -> float:
    """The tokens that asking at `node` should add beyond `bar`, judged by the drafter's recent
    chances. Where another drafter has a guess already, it can confirm or replace that."""
    known = max((child.chance for child in node.children.values()), default=0)
    after = (known + (1 - known) * chance * (1 - _OVERLAP * known) for chance in probabilities)
    expected = sum(max(node.value * it - bar, 0) for it in after) / len(probabilities)
    return expected - max(node.value * known - bar, 0)
