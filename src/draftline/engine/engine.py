"""The only decoding step. Plain decoding is an empty draft, and prefill is the same forward pass
without computing logits."""

import time
from collections.abc import Callable, Iterable
from weakref import WeakSet

from draftline.backends.model import Model, Output
from draftline.backends.prefix_cache import PrefixCache, PrefixStore
from draftline.engine.hidden_states import HiddenStateCache, hidden_layers_of
from draftline.engine.request import Request
from draftline.engine.results import Chunk
from draftline.engine.sequence import Computed, ScheduledSequence, Sequence
from draftline.engine.trace import Trace
from draftline.spec_decode.base import BaseDrafter, EngineContext
from draftline.spec_decode.drafters.grammar import GrammarDrafter
from draftline.spec_decode.drafters.prediction import PredictionDrafter
from draftline.spec_decode.guard import GuardedSession
from draftline.spec_decode.planner.candidates import DraftRequest
from draftline.spec_decode.planner.policy import Policy


class Engine:
    """It is for one thread at a time. The scheduler sees to that."""

    def __init__(
        self, target: Model, drafters: list[BaseDrafter], policy: Policy, clock: Callable[[], float]
    ) -> None:
        self.target, self.drafters, self.policy, self._clock = target, drafters, policy, clock
        self._hidden_layers = hidden_layers_of(drafters, target.info)
        self.prefix_cache: PrefixCache[Computed] = PrefixCache()
        self.hidden_state_caches: WeakSet[HiddenStateCache] = WeakSet()
        self.hidden_bytes_per_token = 4 * len(self._hidden_layers) * target.info.hidden_size
        self.trace: Trace | None = None
        self.prefix_store: PrefixStore | None = None

    def step(self, scheduled: list[tuple[Sequence, int]]) -> list[Chunk | Exception | None]:
        """One pass, in which each sequence computes as many tokens as it is given. One that has
        more to prefill gives None, and one that fails its error."""
        start = self._clock()
        batch = [ScheduledSequence.of(seq, count) for seq, count in scheduled]
        _forgive_overtime(batch)
        self._draft(batch, sum(count for _, count in scheduled))
        _forgive_overtime(batch)
        drafted = self._clock()
        tokens = self._forward(batch)
        computed = self._clock()  # only now is a GPU sure to have finished
        learning = self._learn(batch, computed - drafted)
        _forgive_overtime(batch)
        for item in batch:
            if item.result is None:
                with item.isolated():
                    self._commit(item)

        if any(seq.drafters for seq, _ in scheduled):
            self.policy.observe_pass(tokens, (computed - drafted) / self._share_run(batch))
        outcomes = [
            (item.candidates, item.result.token_ids)
            for item in batch
            if item.candidates and isinstance(item.result, Chunk)
        ]
        if outcomes:
            self.policy.observe_step(outcomes, computed - start + learning)
        times = self._clock() - start, drafted - start + learning, computed - drafted
        for item in batch:
            item.sequence.request.count_step(item.tree, *times)
        if self.trace:
            self.trace.record(batch, *times)
        return [item.result for item in batch]

    def admit(self, request: Request, running: Iterable[Sequence]) -> Sequence:
        """It starts from the longest prefix that is cached, or that is in one of `running`."""
        # The choices of one request share their prompt, so the furthest of them stands for all.
        by_length = sorted(running, key=lambda seq: seq.cache.length)
        furthest = {id(seq.request.prompt): seq for seq in by_length}.values()
        salt, prefixes = request.params.cache_salt, (seq.prefix() for seq in furthest)
        request.admitted = request.admitted or time.monotonic()
        text = request.tokens[: request.unscored.start + 1] if request.unscored else request.tokens
        computed, shared = self.prefix_cache.find(
            salt, request.history, text, prefixes, self._restorable
        )
        if computed:
            cache = computed[0].fork(shared)
            hidden_states = computed[1].fork(cache.length)
        else:
            cache = self.target.new_cache()
            hidden_states = HiddenStateCache(
                list(self._hidden_layers), self.target.info.hidden_size
            )
        if self._hidden_layers:
            self.hidden_state_caches.add(hidden_states)
        elif self.prefix_store:
            cache, on_disk = self.prefix_store.restore(salt, text[:-1], cache)
            shared = max(shared, on_disk)
        if not request.stats.first_token_seconds:
            request.stats.cached_tokens = cache.length
        drafters = dict(enumerate(self.drafters))
        if request.prediction:
            drafters[len(self.drafters)] = PredictionDrafter()
        if grammar := request.sampler.grammar or request.hint:
            drafters[len(self.drafters) + 1] = GrammarDrafter(grammar)
        speculate = request.params.speculate and self.target.info.supports_rollback
        seq = Sequence(request, cache, hidden_states, drafters if speculate else {})
        if self.target.info.state_bytes:
            seq.plan_snapshots(shared, self.target.info.page_size if self.prefix_store else 1)
        return seq

    def release(self, seq: Sequence) -> None:
        for session in seq.sessions.values():
            session.close()
        if seq.request.choice == 0:  # or one request's choices would evict every other prefix
            seq.cache.truncate(seq.cache.length)
            self.prefix_cache.put(seq.prefix())

    def clear_cache(self) -> None:
        self.prefix_cache.entries.clear()
        self.clear_drafters()

    def clear_drafters(self) -> None:
        for drafter in self.drafters:
            drafter.clear_cache()

    def _restorable(self, computed: Computed, length: int) -> int:
        return computed[0].restorable(length) if self.target.info.state_bytes else length

    def _draft(self, batch: list[ScheduledSequence], tokens: int) -> None:
        # Drafters start after the first token, so that they never delay it.
        decoding = [
            item
            for item in batch
            if item.tree
            and not item.prefill
            and item.sequence.drafters
            and item.sequence.request.generated
        ]
        if decoding:
            requests = [self._draft_request(item.sequence) for item in decoding]
            for item, plan in zip(decoding, self.policy.draft(requests, tokens), strict=True):
                item.candidates, item.tree = plan
            self._resume_or_drop([item for item in decoding if item.sequence.cache.pending])

    def _resume_or_drop(self, batch: list[ScheduledSequence]) -> None:
        """For the tokens that self-speculative drafting left pending. A pass resumes from one
        layer, and has no hidden states from before it."""
        layers = range(min(self._hidden_layers.values(), default=self.target.info.layers) + 1)
        for item in batch:
            found = filter(
                None, (session.early_states for session in item.sequence.sessions.values())
            )
            early = next((early for early in found if early.layer in layers), None)
            if early and self.target.info.supports_resumption:
                item.resume(early)
                layers = range(early.layer, early.layer + 1)
            else:
                item.sequence.cache.keep([])

    def _draft_request(self, seq: Sequence) -> DraftRequest:
        request, info = seq.request, self.target.info
        if not seq.sessions:
            context = EngineContext(
                prompt=request.prompt,
                prediction=request.prediction,
                vocab_size=info.vocab_size,
                hidden_states=seq.hidden_states.of_layer,
                cache_salt=request.params.cache_salt,
                target_cache=seq.cache,
                messages=request.messages,
                history=request.history,
            )
            for index, drafter in seq.drafters.items():
                seq.sessions[index] = GuardedSession(drafter, context)
                seq.sessions[index].observe(request.tokens[len(request.prompt) :])
        return DraftRequest(
            request.sampler,
            seq.sessions,
            request.tokens[-1],
            request.remaining,
            info.supports_trees,
        )

    def _forward(self, batch: list[ScheduledSequence]) -> int:
        """Returns the tokens in the pass."""
        inputs = [item.model_input() for item in batch]
        outputs = self.target.forward(inputs, [*self._hidden_layers.values()])
        for item, output in zip(batch, outputs, strict=True):
            if scored := len(item.scored):
                item.sequence.request.score_prompt(output.logits[:scored])
                output = Output(output.logits[scored:], output.hidden)
            item.output = output
            if item.tree and not item.sequence.request.overtime.is_spent:
                with item.isolated():
                    item.token_at = item.sequence.request.decide(item.tree, output.logits)
        return sum(len(seq.tokens) for seq in inputs)

    def _share_run(self, batch: list[ScheduledSequence]) -> float:
        """Of the layers. The first ones are left out if every token of the pass was resumed."""
        resumptions = [item.resumption for item in batch]
        skipped = min(
            part.layer if part and -1 not in part.pending_indices else 0 for part in resumptions
        )
        return 1 - skipped / self.target.info.layers

    def _learn(self, batch: list[ScheduledSequence], pass_seconds: float) -> float:
        """Gives the target's logits to the drafters that learn. Returns the seconds it took."""
        learners = [
            (session, item.tree.paths, item.output.logits)
            for item in batch
            if item.tree and item.output
            for session in item.sequence.sessions.values()
            if session.drafter.learns
        ]
        if not learners or not self.policy.may_learn(pass_seconds):
            return 0
        start = self._clock()
        for session, paths, logits in learners:
            session.observe_logits(paths, logits)
        self.policy.observe_learning(seconds := self._clock() - start)
        return seconds

    def _commit(self, item: ScheduledSequence) -> None:
        assert item.output
        seq, root, path = item.sequence, len(item.prefill), list[int]()
        if item.tree and item.token_at and not seq.request.overtime.is_spent:
            path, item.result = seq.request.verify(item.tree, item.output.logits, item.token_at)
        kept = [*range(root), *(root + node for node in path)]
        if self._hidden_layers:
            seq.hidden_states.extend(item.output.hidden[:, kept])
        seq.cache.keep(
            [item.pending_indices[node] for node in path] if item.pending_indices else kept
        )
        if seq.cache.length in seq.snapshot_lengths:
            seq.cache.snapshot()
        if self.prefix_store and seq.is_worth_storing(len(kept), self.target.info):
            self.prefix_store.save(seq.request.params.cache_salt, seq.request.prompt, seq.cache)
        if isinstance(item.result, Chunk):
            for session in seq.sessions.values():
                session.observe(item.result.token_ids)


def _forgive_overtime(batch: list[ScheduledSequence]) -> None:
    for item in batch:
        item.sequence.request.overtime.seconds = 0
