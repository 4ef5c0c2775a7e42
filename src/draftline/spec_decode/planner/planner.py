"""Drafts only as much as pays. `docs/planner.md` has the equations.

Time is counted in one-token target passes, and goodput is committed tokens in such a unit. A node,
or a call to a drafter, is taken if the tokens that it is expected to add are more than its time
would give at the current goodput. The empty draft is always a choice.

The requests in a pass share its cost, so their candidates are ranked as one list. Under load the
goodput is high and further tokens are dear, and drafts shrink by the same rule.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import truediv
from typing import NamedTuple

from draftline.backends.model import ModelInfo
from draftline.spec_decode.base import BaseDrafter
from draftline.spec_decode.guard import prepare_together
from draftline.spec_decode.planner import constants
from draftline.spec_decode.planner.calibration import Calibration
from draftline.spec_decode.planner.candidates import RANK, Candidates, DraftRequest, Node
from draftline.spec_decode.planner.constants import MAX_TOKENS
from draftline.spec_decode.planner.drafter_stats import DrafterStats
from draftline.spec_decode.planner.pass_costs import PassCosts
from draftline.spec_decode.planner.policy import Outcome, Plan, Policy
from draftline.spec_decode.tree import DraftTree

_Ranked = list[tuple[Node, Candidates]]


@dataclass
class _Backoff:
    """Where a pass takes a few milliseconds, even deciding not to draft costs a few percent."""

    length: int = 0
    left: int = 0
    batch: object = None

    def continues(self, batch: object) -> bool:
        if batch != self.batch:
            self.batch, self.length, self.left = batch, 0, 0
        self.left -= 1
        return self.left >= 0

    def observe(self, idle: bool) -> None:
        self.left = self.length = min(self.length + 1, constants.MAX_BACKOFF_STEPS) if idle else 0


@dataclass
class _Goodput:
    """Moving averages over recent steps."""

    tokens: float
    time: float

    def observe(self, tokens: int, time: float) -> None:
        self.tokens += constants.GOODPUT_RATE * (tokens - self.tokens)
        self.time += constants.GOODPUT_RATE * (min(time, MAX_TOKENS) - self.time)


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
            for node in candidates.ranked()[: MAX_TOKENS - 1]
        ]
        if len(self.batch) > 1:
            nodes.sort(key=lambda pair: RANK(pair[0]), reverse=True)
        return nodes[: len(self.costs) - 1]

    def goodput(self, ranked: _Ranked) -> float:
        usual = max(self.recent.tokens / self.recent.time, self.tokens / self.costs[0])
        tokens = accumulate((node.path_probability for node, _ in ranked), initial=self.tokens)
        promised = max(map(truediv, tokens, self.costs))
        return usual + constants.LOCALITY * max(promised - usual, 0)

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
    max_nodes = MAX_TOKENS - 1
    adaptive = True

    def __init__(
        self, target: ModelInfo, drafters: Sequence[BaseDrafter], clock: Callable[[], float]
    ) -> None:
        self._target, self._drafters, self._clock = target, drafters, clock
        self._passes, self._calibration = PassCosts(target), Calibration()
        self._stats: dict[int, DrafterStats] = defaultdict(DrafterStats)
        self._goodputs: dict[int, _Goodput] = {}  # by the tokens in a pass with no draft
        self._backoff = _Backoff()
        self._step: _Step | None = None
        self._backing_off = self._timing_plain_pass = False
        self._saving = constants.FIRST_SAVING
        self._learning_debt = 0.0  # seconds
        self._learners = {index for index, drafter in enumerate(drafters) if drafter.learns}
        self._network_is_enough, self._is_first_step = False, True

    def draft(self, batch: Sequence[DraftRequest], tokens: int) -> list[Plan]:
        costs, self._step = self._passes.relative[tokens - 1 :], None
        self._backing_off = self._backoff.continues(
            (tokens, *(id(request.sampler) for request in batch))
        )
        self._timing_plain_pass = not self._backing_off and self._passes.needs_plain_pass
        if self._backing_off or self._timing_plain_pass or len(costs) < 2:
            return [(None, DraftTree(request.last_token)) for request in batch]
        self._step = step = _Step(
            [Candidates(request, self._calibration) for request in batch],
            tokens,
            self._passes.one_token_seconds,
            self._goodputs.setdefault(tokens, _Goodput(tokens + 1, costs[0])),
            costs,
            self._passes.marginal[tokens - 1 :],
        )
        if not self._stats:
            self._price_by_size()
        drafters = {drafter for request in batch for drafter in request.sessions}
        order = sorted(drafters, key=lambda drafter: self._stats[drafter].call_cost)
        while self._grow(step, order):
            pass
        chosen = step.best_draft()
        return [
            (candidates, candidates.tree(node for node, owner in chosen if owner is candidates))
            for candidates in step.batch
        ]

    def observe_pass(self, tokens: int, seconds: float) -> None:
        if not self._backing_off or tokens > MAX_TOKENS:
            self._passes.observe(tokens, seconds, plain=tokens == 1 or self._timing_plain_pass)
        self._backing_off = self._timing_plain_pass = False

    def may_learn(self, pass_seconds: float) -> bool:
        allowance = constants.LEARNING_SHARE * pass_seconds
        self._learning_debt = max(self._learning_debt - allowance, 0)
        return not self._learning_debt

    def observe_learning(self, seconds: float) -> None:
        self._learning_debt += seconds

    def observe_step(self, outcomes: Sequence[Outcome], seconds: float) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        if self._is_first_step:  # whose unit was a guess, from the time of a prefill
            for stats in self._stats.values():
                stats.change_unit(self._passes.one_token_seconds / step.unit)
            self._is_first_step = False
        time = max(seconds / step.unit - step.prefill_time, step.costs[0])
        accepted = sum(len(tokens) - 1 for _, tokens in outcomes)
        step.recent.observe(step.tokens + accepted, time)
        saved = (1 + accepted / step.tokens) * step.costs[0] - time
        self._saving += constants.SAVING_RATE * (saved - self._saving)
        time *= 1 + self._backoff.length  # the skipped steps count towards a probe too
        called = any(candidates.root.queried for candidates, _ in outcomes)
        self._backoff.observe(idle=not called or (self._saving < 0 and not accepted))
        for candidates, tokens in outcomes:
            candidates.learn(tokens)
            root = candidates.root
            for drafter in candidates.sessions:
                hit = (
                    tokens[0] in root.proposals.get(drafter, ())
                    if drafter in root.queried
                    else None
                )
                self._stats[drafter].observe_step(time / len(outcomes), hit)
        self._network_is_enough = any(
            drafter.info
            and self._stats[index].is_in_use
            and (not drafter.cross_tokenizer or self._stats[index].is_doing_well)
            for index, drafter in enumerate(self._drafters)
        )

    def _price_by_size(self) -> None:
        """Before any drafter has run, so that one that is too large never has to."""
        token_cost = self._passes.relative[MAX_TOKENS - 1] / MAX_TOKENS
        for index, drafter in enumerate(self._drafters):
            traffic, arithmetic = drafter.share_of(self._target)
            self._stats[index] = DrafterStats(traffic, token_cost * arithmetic)

    def _grow(self, step: _Step, order: Sequence[int]) -> bool:
        """Calls the cheapest drafter that is worth a call, if any is."""
        ranked = step.ranked()
        goodput, chosen = step.goodput(ranked), _Ranked()
        for node, owner in ranked:
            if (
                not node.pinned
                and node.path_probability <= goodput * step.marginal_costs[len(chosen)]
            ):
                break
            chosen.append((node, owner))
        threshold = goodput * step.marginal_costs[len(chosen)]  # for a new node to beat

        for drafter in order:
            queries = []
            for candidates in step.batch:
                own = [node for node, owner in chosen if owner is candidates]
                if self._network_is_enough and drafter in self._learners:
                    own = [node for node in own if node.is_favoured_by(drafter)]
                if nodes := candidates.unqueried(drafter, own):
                    queries.append(_Query(candidates, nodes))
            if not queries:
                continue
            batches = queries[0].candidates.sessions[drafter].drafter.batches
            calls = [queries] if batches else [[query] for query in queries]
            calls = [self._worth_making(step, drafter, call, goodput, threshold) for call in calls]
            for call in filter(None, calls):
                self._call(step, drafter, call)
            if any(calls):
                return True
        return False

    def _worth_making(
        self, step: _Step, drafter: int, queries: list[_Query], goodput: float, threshold: float
    ) -> list[_Query]:
        """Of the queries that one call would serve, those to make."""
        stats, (first, first_nodes, *_) = self._stats[drafter], queries[0]
        min_time = stats.call_cost + first.sessions[drafter].backlog * stats.prefill_cost
        likely = [
            _Query(candidates, [node for node in nodes if node.path_probability > threshold])
            for candidates, nodes, *_ in queries
            if min_time < constants.FREE_CALL or candidates.has_block_of(drafter)
        ]
        if free := [query for query in likely if query.nodes]:
            return free
        if len(likely) == len(queries):
            return []
        if first.sessions[drafter].drafter.block_size:
            roots = (
                query.candidates for query in queries if not query.candidates.has_block_of(drafter)
            )
            queries = [_Query(candidates, [candidates.root]) for candidates in roots]

        queries = [self._appraise(step, drafter, query, goodput, threshold) for query in queries]
        queries = [query for query in queries if query.expected_gain > goodput * query.prefill_time]
        time = stats.cost_of(sum(len(query.nodes) for query in queries))
        time += sum(query.prefill_time for query in queries)
        if queries and sum(query.expected_gain for query in queries) > goodput * time:
            return queries
        may_probe = step.tokens == 1 or threshold < constants.PROBE_THRESHOLD
        if may_probe and first_nodes[0] is first.root and stats.probe(min_time):
            return [_Query(first, [first.root])]
        return []

    def _appraise(
        self, step: _Step, drafter: int, query: _Query, goodput: float, threshold: float
    ) -> _Query:
        stats, candidates = self._stats[drafter], query.candidates
        probabilities, gains = stats.expected_probabilities(), {}
        cheapness = max(1 - constants.LOOKAHEAD_COST * goodput * stats.call_cost, 0)
        lookahead = 1 + constants.LOOKAHEAD * cheapness
        if block_size := candidates.sessions[drafter].drafter.block_size:
            runs = [
                sum(probability**depth for depth in range(block_size))
                for probability in probabilities
            ]
            lookahead = sum(runs) / len(runs)
        for node in query.nodes:
            if node.path_probability > threshold:
                gain = lookahead * _expected_gain(node, probabilities, threshold)
                if gain > goodput * stats.call_cost * constants.FURTHER_PATH:
                    gains[node] = gain
        # A drafter with a KV cache has to compute every node above those too.
        needed = {ancestor for node in gains for ancestor in node.with_ancestors()}
        request = candidates.request
        tokens_ahead = min(request.remaining, constants.EXPECTED_TOKENS + request.sampler.generated)
        calls_ahead = constants.CALLS_PER_STEP * tokens_ahead * step.tokens / step.recent.tokens
        prefill_time = (
            candidates.sessions[drafter].backlog * stats.prefill_cost / max(calls_ahead, 1)
        )
        nodes = [node for node in query.nodes if node in needed]
        return _Query(candidates, nodes, sum(gains.values()), prefill_time)

    def _call(self, step: _Step, drafter: int, queries: list[_Query]) -> None:
        sessions = [
            (query.candidates.sessions[drafter], [node.path for node in query.nodes])
            for query in queries
        ]
        backlog, start = sum(session.backlog for session, _ in sessions), self._clock()
        is_free = all(query.candidates.has_block_of(drafter) for query in queries)
        if len(queries) > 1:
            prepare_together(sessions)
        best, is_spare = [], self._network_is_enough and drafter in self._learners
        floor = constants.SPARE_CONFIDENCE if is_spare else 0
        for candidates, nodes, *_ in queries:
            pinned_elsewhere = sum(other.pinned for other in step.batch) - candidates.pinned
            max_pinned = min(len(step.costs) - pinned_elsewhere, MAX_TOKENS) - 1
            found = candidates.query(drafter, nodes, max_pinned, floor)
            best += found[:2]  # so no one call fills the history
        paths, time = (
            sum(len(query.nodes) for query in queries),
            (self._clock() - start) / step.unit,
        )
        if not is_free:
            self._stats[drafter].observe_call(paths, backlog, time, best)
        if backlog > constants.LONG_PREFILL:
            step.prefill_time += time


def _expected_gain(node: Node, probabilities: Sequence[float], threshold: float) -> float:
    """The tokens that a query at `node` should add beyond `threshold`, judged by the drafter's
    recent accept probabilities. Where another drafter has a guess, it can add only the rest."""
    known = max((child.accept_probability for child in node.children.values()), default=0)
    unexplained = (1 - known) * (1 - constants.OVERLAP * known)
    after = (known + unexplained * probability for probability in probabilities)
    gains = (max(node.path_probability * probability - threshold, 0) for probability in after)
    return sum(gains) / len(probabilities) - max(node.path_probability * known - threshold, 0)
