"""The only decoding step. Plain decoding is an empty draft, and prefill is the same forward pass
without computing logits."""

import time
from collections.abc import Callable, Iterable
from itertools import starmap

from draftline._loops import DraftTree
from draftline.backends.model import Model, Output
from draftline.engine.cache_manager import CacheManager
from draftline.engine.request import Request
from draftline.engine.results import Chunk
from draftline.engine.sequence import ScheduledSequence, Sequence
from draftline.engine.trace import Trace
from draftline.spec_decode.base import BaseDrafter
from draftline.spec_decode.drafters.grammar import GrammarDrafter
from draftline.spec_decode.drafters.prediction import PredictionDrafter
from draftline.spec_decode.planner.policy import Outcome, Policy
from draftline.spec_decode.speculation import Speculation


class Engine:
    """It is for one thread at a time. The scheduler sees to that."""

    def __init__(
        self, target: Model, drafters: list[BaseDrafter], policy: Policy, clock: Callable[[], float]
    ) -> None:
        self.target, self.drafters, self.policy, self._clock = target, drafters, policy, clock
        self.caches = CacheManager(target, drafters)
        self.trace: Trace | None = None

    def step(self, scheduled: list[tuple[Sequence, int]]) -> list[Chunk | Exception | None]:
        """One pass, in which each sequence computes as many tokens as it is given. One that has
        more to prefill gives None, and one that fails its error."""
        start = self._clock()
        batch = [*starmap(ScheduledSequence, scheduled)]
        self._draft(batch)
        drafted = self._clock()
        inputs = [*map(ScheduledSequence.model_input, batch)]
        outputs = self.target.forward(inputs, self.caches.hidden_layers)
        computed = self._clock()
        _forgive_overtime(batch)
        for item, output in zip(batch, outputs, strict=True):
            try:
                self._commit(item, output)
            except Exception as error:  # it is this request's failure, and no other's
                item.result = error
        verified = self._clock()
        outcomes = self._observe(batch)
        draft_seconds, target_seconds = (
            drafted - start + self._clock() - verified,
            computed - drafted,
        )
        if any(item.sequence.drafters for item in batch):
            self.policy.observe_pass(sum([len(seq.tokens) for seq in inputs]), target_seconds)
        if outcomes:
            self.policy.observe_step(outcomes, draft_seconds + target_seconds)
        times = self._clock() - start, draft_seconds, target_seconds
        for item in batch:
            item.sequence.request.count_step(item.draft, *times)
        if self.trace and not batch[0].sequence.request.requester.is_guess:
            self.trace.record(batch, *times)
        return [item.result for item in batch]

    def admit(self, request: Request, running: Iterable[Sequence]) -> Sequence:
        request.admitted = request.admitted or time.perf_counter()
        seq = self.caches.acquire(request, running)
        if not request.stats.first_token_seconds:
            request.stats.cached_tokens = seq.cache.length
        drafters = dict(enumerate(self.drafters))
        if len(request.prediction):
            drafters[len(self.drafters)] = PredictionDrafter()
        if grammar := request.sampler.grammar or request.hint:
            drafters[len(self.drafters) + 1] = GrammarDrafter(grammar)
        if request.params.speculate and request.remaining and self.target.info.supports_rollback:
            seq.drafters = drafters
        return seq

    def release(self, seq: Sequence) -> None:
        if seq.speculation:
            seq.speculation.close()
        self.caches.release(seq)

    def clear_cache(self) -> None:
        self.caches.prefixes.entries.clear()
        for drafter in self.drafters:
            drafter.clear_cache()

    def _draft(self, batch: list[ScheduledSequence]) -> None:
        policy, items, speculations, tokens = self.policy, [], [], 0
        is_chain = policy.is_chain or not self.target.info.supports_trees
        for item in batch:
            seq, request = item.sequence, item.sequence.request
            tokens += len(item.prefill) + (item.draft is not None)
            # Drafters start after the first token, so that they never delay it.
            if seq.drafters and item.draft and not item.prefill and request.generated:
                speculation = seq.speculation or self._start_drafters(seq)
                speculation.generated, speculation.remaining = request.generated, request.remaining
                max_depth = request.remaining - 1
                speculation.tree.start(request.tokens[-1], policy.max_nodes, max_depth, is_chain)
                items.append(item)
                speculations.append(speculation)
        if items:
            _forgive_overtime(items)
            sizes = policy.draft(speculations, tokens)
            for item, speculation, size in zip(items, speculations, sizes, strict=True):
                item.draft = speculation.choose(size)
                if item.sequence.cache.pending:  # a drafter has used the target's cache
                    item.sequence.cache.keep([])

    def _start_drafters(self, seq: Sequence) -> Speculation:
        request = seq.request
        # The prediction gets the credit for its tokens, since users are told how it did.
        tree = DraftTree(request.sampler.native, self.policy.calibration, len(self.drafters))
        context = request.session_context(
            tree, seq.computed, self.caches.prefixes, self.target.info
        )
        seq.speculation = Speculation(seq.drafters, context)
        seq.speculation.observe(request.tokens[len(request.prompt) :], None)
        return seq.speculation

    def _commit(self, item: ScheduledSequence, output: Output) -> None:
        seq, request, root = item.sequence, item.sequence.request, len(item.prefill)
        if item.scored:
            request.score_prompt(output.logits[: len(item.scored)])
            output = Output(output.logits[len(item.scored) :], output.hidden)
        item.logits, path = output.rows, list[int]()
        if item.draft and not (request.overtime and request.overtime.is_spent):
            path, item.result = request.verify(item.draft, output)
        elif not request.remaining and root == seq.uncomputed:
            item.result = request.end_at_prompt()
        self.caches.commit(seq, [*range(root + len(path))] if root else path, output.hidden)

    @staticmethod
    def _observe(batch: list[ScheduledSequence]) -> list[Outcome]:
        """Tells the drafters what was committed."""
        outcomes: list[Outcome] = []
        for item in batch:
            if (speculation := item.sequence.speculation) and isinstance(item.result, Chunk):
                speculation.observe(item.result.token_ids, item.logits)
                outcomes.append((speculation, item.result.token_ids))
        return outcomes


def _forgive_overtime(batch: list[ScheduledSequence]) -> None:
    for item in batch:
        if overtime := item.sequence.request.overtime:
            overtime.seconds = 0
