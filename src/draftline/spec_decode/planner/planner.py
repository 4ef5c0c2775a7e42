"""Drafts only as much as pays.

Time is counted in one-token target passes, and goodput is committed tokens in such a unit. A node,
or a call to a drafter, is taken if the tokens that it is expected to add are more than its time
would give at the current goodput. The empty draft is always a choice.

The requests in a pass share its cost, so their candidates are ranked as one list. Under load the
goodput is high and further tokens are dear, and drafts shrink by the same rule.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from operator import truediv
from typing import NamedTuple

from draftline.backends.model import ModelInfo
from draftline.sampling.sampler import Sampler
from draftline.sampling.verifiers import CoupledVerifier
from draftline.spec_decode.base import BaseDrafter
from draftline.spec_decode.guard import prepare_together
from draftline.spec_decode.planner import constants
from draftline.spec_decode.planner.calibration import Calibration
from draftline.spec_decode.planner.candidates import RANK, Candidates, DraftRequest, Node
from draftline.spec_decode.planner.costs import DrafterCost, PassCosts
from draftline.spec_decode.planner.policy import Outcome, Plan, Policy
from draftline.spec_decode.planner.record import TrackRecord
from draftline.spec_decode.tree import DraftTree

_Ranked = list[tuple[Node, Candidates]]


@dataclass
class _Regime:
    """What is learned separately for each kind of sampling, since acceptance depends on it."""

    calibration: Calibration = field(default_factory=Calibration)
    records: dict[int, TrackRecord] = field(default_factory=lambda: defaultdict(TrackRecord))


@dataclass
class _Backoff:
    length: int = 0
    left: int = 0
    active: bool = False
    batch: object = None

    def continues(self, batch: object) -> bool:
        if batch != self.batch:
            self.batch, self.length, self.left = batch, 0, 0
        self.active, self.left = self.left > 0, max(self.left - 1, 0)
        return self.active

    def plan(self, idle: bool) -> None:
        self.left = self.length = min(self.length + 1, constants.MAX_BACKOFF_STEPS) if idle else 0


@dataclass
class _Goodput:
    """Moving averages over recent steps."""

    tokens: float
    time: float


@dataclass
class _Step:
    """The candidates of all the requests in one pass, and what that pass would cost."""

    batch: list[Candidates]
    tokens: int  # before any is drafted
    unit: float  # the seconds of a one-token pass
    recent: _Goodput
    costs: list[float]  # of the pass, by drafted tokens
    marginal_costs: list[float]  # of a further token, by the same
    prefill_time: float = 0  # the drafters', which says nothing about the goodput

    def ranked(self) -> _Ranked:
        nodes = [
            (node, candidates)
            for candidates in self.batch
            for node in candidates.ranked()[: constants.MAX_TOKENS - 1]
        ]
        if len(self.batch) > 1:
            nodes.sort(key=lambda pair: RANK(pair[0]), reverse=True)
        return nodes[: len(self.costs) - 1]

    def goodput(self, ranked: _Ranked) -> float:
        plain = self.tokens / self.costs[0]
        goodput = max(self.recent.tokens / self.recent.time, constants.MARGIN * plain)
        tokens = accumulate((node.path_probability for node, _ in ranked), initial=self.tokens)
        return goodput + constants.LOCALITY * max(
            max(map(truediv, tokens, self.costs)) - goodput, 0
        )

    def best_draft(self) -> _Ranked:
        ranked = self.ranked()
        goodput = self.goodput(ranked)
        tokens = [0, *accumulate(node.path_probability for node, _ in ranked)]
        sizes = range(sum(candidates.pinned for candidates in self.batch), len(tokens))
        return ranked[: max(sizes, key=lambda size: tokens[size] - goodput * self.costs[size])]


class _Query(NamedTuple):
    candidates: Candidates
    nodes: list[Node]
    expected_gain: float = 0  # in tokens
    prefill_time: float = 0  # this call's share of the drafter's prefill


class Planner(Policy):
    max_nodes = constants.MAX_TOKENS - 1
    adaptive = True

    def __init__(
        self, target: ModelInfo, drafters: Sequence[BaseDrafter], clock: Callable[[], float]
    ) -> None:
        self._target, self._drafters, self._clock = target, drafters, clock
        self._passes = PassCosts(target.free_tokens)
        self._costs: dict[int, DrafterCost] = defaultdict(DrafterCost)
        self._regimes: dict[tuple[int, bool], _Regime] = defaultdict(_Regime)
        self._goodputs: dict[tuple[int, tuple[int, bool] | None], _Goodput] = {}
        self._step: _Step | None = None
        self._withheld = False  # drafts, so as to time a plain pass
        self._backoff = _Backoff()

    def draft(self, batch: Sequence[DraftRequest], tokens: int, context: int) -> list[Plan]:
        self._passes.set_context(context)
        costs, self._step = self._passes.relative[tokens - 1 :], None
        if self._backoff.continues((tokens, *(id(request.sampler) for request in batch))):
            return _no_drafts(batch)
        self._withheld = self._passes.needs_plain_pass
        if self._withheld or len(costs) < 2:
            return _no_drafts(batch)
        load = tokens, _kind(batch[0].sampler) if tokens == 1 else None
        self._step = step = _Step(
            [Candidates(request, self._regime(request).calibration) for request in batch],
            tokens,
            self._passes.one_token_seconds(context),
            self._goodputs.setdefault(load, _Goodput(tokens + 1, costs[0])),
            costs,
            self._passes.marginal[tokens - 1 :],
        )
        self._price_by_size()
        drafters = {drafter for request in batch for drafter in request.sessions}
        order = sorted(drafters, key=lambda drafter: self._costs[drafter].call)
        while self._grow(step, order):
            pass
        chosen = step.best_draft()
        return [
            (candidates, candidates.tree(node for node, owner in chosen if owner is candidates))
            for candidates in step.batch
        ]

    def observe_pass(self, tokens: int, context: int, seconds: float) -> None:
        if not self._backoff.active or tokens > constants.MAX_TOKENS:
            self._passes.observe(tokens, context, seconds, plain=tokens == 1 or self._withheld)
        self._withheld = self._backoff.active = False

    def observe_step(self, outcomes: Sequence[Outcome], seconds: float) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        time, recent = max(seconds / step.unit - step.prefill_time, step.costs[0]), step.recent
        committed = step.tokens + sum(len(tokens) - 1 for _, tokens in outcomes)
        recent.tokens += (committed - recent.tokens) * (1 - constants.GOODPUT_MEMORY)
        recent.time += (min(time, constants.MAX_TOKENS) - recent.time) * (
            1 - constants.GOODPUT_MEMORY
        )
        # Steps of backoff count towards the next probe too.
        time *= 1 + self._backoff.length
        self._backoff.plan(idle=not any(candidates.root.queried for candidates, _ in outcomes))
        for candidates, tokens in outcomes:
            candidates.learn(tokens)
            root = candidates.root
            for drafter in candidates.sessions:
                hit = (
                    tokens[0] in root.proposals.get(drafter, ())
                    if drafter in root.queried
                    else None
                )
                self._record(candidates, drafter).observe_step(time / len(outcomes), hit)

    def _regime(self, request: DraftRequest) -> _Regime:
        return self._regimes[_kind(request.sampler)]

    def _record(self, candidates: Candidates, drafter: int) -> TrackRecord:
        return self._regime(candidates.request).records[drafter]

    def _price_by_size(self) -> None:
        """Until a drafter has run, so that one that is too large never has to."""
        for index, drafter in enumerate(self._drafters):
            if index not in self._costs and constants.PRIOR:
                traffic, arithmetic = drafter.share_of(self._target)
                token = self._passes.relative[constants.MAX_TOKENS - 1] / constants.MAX_TOKENS
                self._costs[index] = DrafterCost(call=traffic, prefill=token * arithmetic)

    def _grow(self, step: _Step, order: Sequence[int]) -> bool:
        """Makes one call to the cheapest drafter that is worth one, if any is."""
        ranked = step.ranked()
        goodput, chosen = step.goodput(ranked), _Ranked()
        for node, owner in ranked:
            price = goodput * step.marginal_costs[len(chosen)]
            if not node.pinned and node.path_probability <= price:
                break
            chosen.append((node, owner))
        # What a new node has to beat: the price of another token, or the node it would replace.
        threshold = goodput * step.marginal_costs[len(chosen)]
        if chosen and not chosen[-1][0].pinned and constants.REPLACE:
            threshold = min(threshold, chosen[-1][0].path_probability)

        for drafter in order:
            queries = []
            for candidates in step.batch:
                own = (node for node, owner in chosen if owner is candidates)
                if nodes := candidates.unqueried(drafter, own):
                    queries.append(_Query(candidates, nodes))
            batches = all(query.candidates.sessions[drafter].drafter.batches for query in queries)
            calls = [queries] if batches else [[query] for query in queries]
            calls = [
                self._worth_making(step, drafter, call, goodput, threshold)
                for call in calls
                if call
            ]
            for call in filter(None, calls):
                self._call(step, drafter, call)
            if any(calls):
                return True
        return False

    def _worth_making(
        self, step: _Step, drafter: int, queries: list[_Query], goodput: float, threshold: float
    ) -> list[_Query]:
        """Of the queries that one call would serve, those to make."""
        cost, (first, nodes, *_) = self._costs[drafter], queries[0]
        min_time = cost.call + first.sessions[drafter].backlog * cost.prefill
        if min_time < constants.FREE_CALL:
            queries = [
                _Query(
                    candidates,
                    [
                        node
                        for node in nodes
                        if node.path_probability > threshold or (not node.path and step.tokens == 1)
                    ],
                )
                for candidates, nodes, *_ in queries
            ]
            return [query for query in queries if query.nodes]

        queries = [self._appraise(step, drafter, query, goodput, threshold) for query in queries]
        queries = [query for query in queries if query.expected_gain > goodput * query.prefill_time]
        time = cost.of(sum(len(query.nodes) for query in queries))
        time += sum(query.prefill_time for query in queries)
        if queries and sum(query.expected_gain for query in queries) > goodput * time:
            return queries
        # Under a load that leaves no room for a fair guess, a probe could find nothing of use.
        room = step.tokens == 1 or threshold < constants.PROBE_THRESHOLD
        if room and nodes[0] is first.root and self._record(first, drafter).probe(min_time):
            return [_Query(first, [first.root])]
        return []

    def _appraise(
        self, step: _Step, drafter: int, query: _Query, goodput: float, threshold: float
    ) -> _Query:
        cost, candidates = self._costs[drafter], query.candidates
        probabilities, gains = self._record(candidates, drafter).probabilities(), {}
        lookahead = 1 + constants.LOOKAHEAD * max(
            1 - constants.LOOKAHEAD_COST * goodput * cost.call, 0
        )
        for node in query.nodes:
            if node.path_probability > threshold:
                gain = lookahead * _expected_gain(node, probabilities, threshold)
                if gain > goodput * cost.call * constants.FURTHER_PATH:
                    gains[node] = gain
        # A drafter with a KV cache has to compute every node above those too.
        needed = {ancestor for node in gains for ancestor in node.with_ancestors()}
        # A prefill serves every call still to come.
        request = candidates.request
        ahead = min(request.remaining, constants.EXPECTED_TOKENS + request.sampler.generated)
        calls = max(constants.CALLS_PER_STEP * ahead * step.tokens / step.recent.tokens, 1)
        prefill_time = (
            constants.BACKLOG * candidates.sessions[drafter].backlog * cost.prefill / calls
        )
        nodes = [node for node in query.nodes if node in needed]
        return _Query(candidates, nodes, sum(gains.values()), prefill_time)

    def _call(self, step: _Step, drafter: int, queries: list[_Query]) -> None:
        sessions = [
            (query.candidates.sessions[drafter], [node.path for node in query.nodes])
            for query in queries
        ]
        backlog, start = sum(session.backlog for session, _ in sessions), self._clock()
        if len(queries) > 1:
            prepare_together(sessions)
        for candidates, nodes, *_ in queries:
            pinned_elsewhere = sum(other.pinned for other in step.batch) - candidates.pinned
            max_pinned = min(len(step.costs) - pinned_elsewhere, constants.MAX_TOKENS) - 1
            best = candidates.query(drafter, nodes, max_pinned)
            self._record(candidates, drafter).observe_probabilities(best[:2])
        time = (self._clock() - start) / step.unit
        self._costs[drafter].observe(sum(len(query.nodes) for query in queries), backlog, time)
        if backlog > constants.MAX_TOKENS and constants.UPFRONT:
            step.prefill_time += time


def _no_drafts(batch: Sequence[DraftRequest]) -> list[Plan]:
    return [(None, DraftTree(request.last_token)) for request in batch]


def _kind(sampler: Sampler) -> tuple[int, bool]:
    band = min(math.ceil(2 * sampler.params.temperature), constants.BANDS)
    return band, isinstance(sampler.verifier, CoupledVerifier)


def _expected_gain(node: Node, probabilities: Sequence[float], threshold: float) -> float:
    """The tokens that a query at `node` should add beyond `threshold`, judged by the drafter's
    recent accept probabilities. Where another drafter has a guess, it can confirm or replace it."""
    known = max((child.accept_probability for child in node.children.values()), default=0)
    after = (
        known + (1 - known) * probability * (1 - constants.OVERLAP * known)
        for probability in probabilities
    )
    gains = (max(node.path_probability * probability - threshold, 0) for probability in after)
    return sum(gains) / len(probabilities) - max(node.path_probability * known - threshold, 0)
