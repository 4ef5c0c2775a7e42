"""Drafts only as much as pays. `docs/planner.md` has the equations.

Time is counted in one-token target passes, and goodput is committed tokens in such a unit. A node,
or a call to a drafter, is taken if the tokens that it is expected to add are more than its time
would give at the current goodput. The empty draft is always a choice.

The requests in a pass share its cost, so their candidates are ranked as one list. Under load the
goodput is high and further tokens are dear, and drafts shrink by the same rule.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import truediv

from draftline.backends.model import ModelInfo
from draftline.spec_decode.base import ROOT, Nodes
from draftline.spec_decode.planner import constants
from draftline.spec_decode.planner.constants import MAX_TOKENS
from draftline.spec_decode.planner.drafter_stats import DrafterStats
from draftline.spec_decode.planner.pass_costs import PassCosts
from draftline.spec_decode.planner.policy import Outcome, Policy, grow
from draftline.spec_decode.speculation import Speculation, ask


class _Step:
    """The requests in one pass, and what their trees are worth as they now stand."""

    goodput: float
    threshold: float
    """The path probability that a further node needs to be worth its place."""

    def __init__(
        self, batch: Sequence[Speculation], tokens: int, passes: PassCosts, recent: list[float]
    ) -> None:
        self.batch, self.tokens, self.recent = batch, tokens, recent
        self.unit = passes.one_token_seconds
        # Both are indexed by the number of drafted tokens.
        self.costs, self._marginal = passes.relative[tokens - 1 :], passes.marginal[tokens - 1 :]
        self._usual_goodput = max(recent[0] / recent[1], tokens / self.costs[0])
        for speculation in batch:
            speculation.tree.floor = self._usual_goodput * self._marginal[0]

    def price(self) -> None:
        ranked = []
        for speculation in self.batch:
            ranked += speculation.tree.probabilities()
        ranked.sort(reverse=True)
        self._expected = [*accumulate(ranked, initial=self.tokens)]
        usual, promised = self._usual_goodput, max(map(truediv, self._expected, self.costs))
        self.goodput = goodput = usual + constants.LOCALITY * max(promised - usual, 0)
        for probability, marginal in zip([*ranked, 0], self._marginal, strict=False):
            self.threshold = goodput * marginal
            if probability <= self.threshold:
                break
        for speculation in self.batch:
            speculation.tree.floor = self.threshold

    def best_sizes(self) -> list[int]:
        pairs = zip(self._expected, self.costs, strict=False)
        gains = [tokens - self.goodput * cost for tokens, cost in pairs]
        size = gains.index(max(gains))
        if len(self.batch) == 1:
            return [size]
        nodes = [
            (-probability, index)
            for index, speculation in enumerate(self.batch)
            for probability in speculation.tree.probabilities()
        ]
        sizes = Counter([index for _, index in sorted(nodes)[:size]])
        return [sizes[index] for index in range(len(self.batch))]


class Planner(Policy):
    adaptive = True

    def __init__(self, target: ModelInfo, clock: Callable[[], float]) -> None:
        super().__init__(MAX_TOKENS - 1)
        self._target, self._clock, self._passes = target, clock, PassCosts(target)
        self._stats: dict[int, DrafterStats] = {}
        # Moving averages of a step's tokens and time, by the tokens in a pass with no draft.
        self._recent: dict[int, list[float]] = {}
        self._step: _Step | None = None
        self._paid: list[int] = []
        self._is_first_step = True

    def draft(self, batch: Sequence[Speculation], tokens: int) -> list[int]:
        passes, self._step = self._passes, None
        if passes.needs_plain_pass or tokens >= len(passes.relative):
            return [0] * len(batch)
        recent = self._recent.setdefault(tokens, [tokens + 1, passes.relative[tokens - 1]])
        self._step = step = _Step(batch, tokens, passes, recent)
        free, self._paid = self._sort_drafters(batch)
        for speculation in batch:
            for source in free:
                if nodes := speculation.tree.frontier(source):
                    self._call(step, source, [(speculation, nodes)], 0)
        while True:
            for speculation in batch:
                grow(speculation, free)
            step.price()
            for source in self._paid:
                if self._consider(step, source):
                    break
            else:
                return step.best_sizes()

    def observe_pass(self, tokens: int, seconds: float) -> None:
        self._passes.observe(tokens, seconds)

    def observe_step(self, outcomes: Sequence[Outcome], seconds: float) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        if self._is_first_step:  # its unit was a guess, from the time of a prefill
            self._is_first_step = False
            for stats in self._stats.values():
                if stats.is_timed:
                    stats.call_cost *= step.unit / self._passes.one_token_seconds
        time, committed = min(max(seconds / step.unit, step.costs[0]), MAX_TOKENS), step.tokens
        for speculation, tokens in outcomes:
            committed += len(tokens) - 1
            speculation.tree.learn(tokens)
            for source in self._paid:
                hit = speculation.tree.foresaw(source, tokens[0])
                self._stats[source].observe_step(time / len(outcomes), hit)
        step.recent[0] += constants.GOODPUT_RATE * (committed - step.recent[0])
        step.recent[1] += constants.GOODPUT_RATE * (time - step.recent[1])

    def _sort_drafters(self, batch: Sequence[Speculation]) -> tuple[list[int], list[int]]:
        """Returns the sources that are free to call, and the others from the cheapest up."""
        drafters, free, paid = dict(batch[0].drafters), [], {}
        for speculation in batch[1:]:
            drafters |= speculation.drafters
        for source, drafter in drafters.items():
            if source not in self._stats:
                token_cost = self._passes.relative[MAX_TOKENS - 1] / MAX_TOKENS
                self._stats[source] = DrafterStats(drafter.cost(self._target), token_cost)
            stats = self._stats[source]
            if stats.is_timed and stats.call_cost < constants.FREE_CALL and not stats.prefill_cost:
                free.append(source)
            else:
                paid[source] = stats.call_cost
        return free, sorted(paid, key=paid.__getitem__)

    def _consider(self, step: _Step, source: int) -> bool:
        """Calls a drafter wherever that is worth its time. Returns whether it did."""
        if self._stats[source].declared.is_shared:
            return self._consider_call(step, source, step.batch)
        calls = [self._consider_call(step, source, [speculation]) for speculation in step.batch]
        return any(calls)

    def _consider_call(self, step: _Step, source: int, batch: Sequence[Speculation]) -> bool:
        stats, queries, probe = self._stats[source], list[tuple[Speculation, Nodes]](), None
        gain, time, backlogs = 0.0, stats.call_cost * (1 - constants.FURTHER_NODE), 0
        for speculation in batch:
            if not (prospects := speculation.tree.prospects(source)):
                continue
            nodes, own_gain = _worthwhile(step, stats, prospects)
            backlog, prefill_time = speculation.backlog(source), 0.0
            if backlog:
                ahead = min(
                    speculation.remaining, constants.EXPECTED_TOKENS + speculation.generated
                )
                calls = constants.CALLS_PER_STEP * ahead * step.tokens / step.recent[0]
                prefill_time = backlog * stats.prefill_cost / max(calls, 1)
            if own_gain > step.goodput * prefill_time:
                # A drafter with a KV cache has to compute every node above those too.
                nodes = speculation.tree.with_ancestors(source, nodes)
                queries.append((speculation, nodes))
                gain, backlogs = gain + own_gain, backlogs + backlog
                time += stats.call_cost * constants.FURTHER_NODE * len(nodes) + prefill_time
            if not probe and prospects[0][0] == ROOT and step.threshold < constants.PROBE_THRESHOLD:
                probe = speculation, backlog
        if queries and gain > step.goodput * time:
            self._call(step, source, queries, backlogs)
        elif probe and stats.probe(stats.call_cost + probe[1] * stats.prefill_cost):
            self._call(step, source, [(probe[0], [ROOT])], probe[1])
        else:
            return False
        return True

    def _call(
        self, step: _Step, source: int, queries: list[tuple[Speculation, Nodes]], backlog: int
    ) -> None:
        start = self._clock()
        best = ask(source, queries)
        time = (self._clock() - start) / step.unit
        # Only the first nodes count, so that no one call fills the history.
        self._stats[source].observe_call(len(best), backlog, time, best[: 2 * len(queries)])


def _worthwhile(
    step: _Step, stats: DrafterStats, prospects: Sequence[tuple[int, float, float]]
) -> tuple[list[int], float]:
    """Returns the nodes that repay their share of a call, and the tokens that the call should add
    there beyond the threshold. Where another drafter has a guess, it can add only the rest."""
    low, high = stats.expected_probabilities()
    threshold, call_tokens = step.threshold, step.goodput * stats.call_cost
    nodes, total, run = [], 0.0, 1.0
    if (depth := stats.declared.depth) > 1:  # one call at the root drafts a whole run of tokens
        run = sum(low**ahead + high**ahead for ahead in range(depth)) / 2
        prospects = prospects[:1]
    for node, probability, known in prospects:
        before = probability * known - threshold
        room = probability * (1 - known) * (1 - constants.OVERLAP * known)
        after = (max(before + room * low, 0) + max(before + room * high, 0)) / 2
        gain = run * (after - max(before, 0))
        if gain > call_tokens * constants.FURTHER_NODE:
            nodes.append(node)
            total += gain
    return nodes, total
