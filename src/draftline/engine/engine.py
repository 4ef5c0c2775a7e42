"""The only decoding step. Plain decoding is an empty draft, and a prompt is rows with no logits."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from weakref import WeakSet

from draftline.backends.model import COMMITTED, Cache, Model, Output, SequenceInput
from draftline.backends.prefix_cache import Prefix, PrefixCache
from draftline.engine.hidden_states import HiddenStateCache, hidden_layers_of
from draftline.engine.request import Request
from draftline.engine.results import Chunk
from draftline.spec_decode.drafters.grammar import GrammarDrafter
from draftline.spec_decode.drafters.prediction import PredictionDrafter
from draftline.spec_decode.drafters.self_speculative import SharingContext
from draftline.spec_decode.guard import GuardedSession
from draftline.spec_decode.planner.candidates import Candidates
from draftline.spec_decode.planner.policy import Policy
from draftline.spec_decode.protocol import Drafter
from draftline.spec_decode.tree import DraftTree

_Read = tuple[Cache, HiddenStateCache]


@dataclass(eq=False)
class Running:
    """A request, and what the engine holds for it."""

    request: Request
    cache: Cache
    features: HiddenStateCache
    drafters: dict[int, Drafter]
    sessions: dict[int, GuardedSession] = field(default_factory=dict)

    @property
    def unread(self) -> int:
        """Tokens that the target has yet to read. It is 1 once the prompt is done."""
        return len(self.request.tokens) - self.cache.length

    def prefix(self) -> Prefix[_Read]:
        tokens = self.request.tokens[: self.cache.length]
        return Prefix(self.request.options.cache_salt, tokens, (self.cache, self.features))


@dataclass(eq=False)
class _Work:
    """One request's part in a pass: a chain of known tokens, then the tree if it is reached."""

    running: Running
    known: list[int]
    tree: DraftTree | None
    candidates: Candidates | None = None
    output: Output | None = None
    token_at: Callable[[int], int] | None = None
    result: Chunk | Exception | None = None

    def rows(self) -> SequenceInput:
        cache, first = self.running.cache, len(self.known)
        if self.tree is None:
            return SequenceInput.chain(cache, self.known)
        parents = [*range(COMMITTED, first - 1), *(first + it for it in self.tree.parents)]
        wanted = range(first, first + len(self.tree))
        return SequenceInput(cache, self.known + self.tree.tokens, parents, wanted)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """A failure in here is this request's, and no other's."""
        try:
            yield
        except Exception as error:
            self.result = error


class Engine:
    """It is for one thread at a time. The scheduler sees to that."""

    def __init__(
        self, target: Model, drafters: Sequence[Drafter], policy: Policy, clock: Callable[[], float]
    ) -> None:
        self.target, self.drafters, self.policy, self._clock = target, drafters, policy, clock
        self._hidden_layers = hidden_layers_of(drafters, target.info)
        self.prefixes: PrefixCache[_Read] = PrefixCache()
        self.features: WeakSet[HiddenStateCache] = WeakSet()
        self.feature_bytes = 4 * len(self._hidden_layers) * target.info.hidden_size
        """For each row."""

    def step(self, batch: Sequence[tuple[Running, int]]) -> list[Chunk | Exception | None]:
        """One pass, in which each request reads as many of its unread tokens as it is given.
        One that has more left gives None, and one that fails its error."""
        start = self._clock()
        context = sum(running.cache.length for running, _ in batch)
        work = [self._begin(running, rows) for running, rows in batch]
        self._draft(work, sum(rows for _, rows in batch), context)
        drafted = self._clock()
        rows = [it.rows() for it in work]
        outputs = self.target.forward(rows, [*self._hidden_layers.values()])
        for each, output in zip(work, outputs, strict=True):
            each.output = output
            if each.tree:
                with each.alone():
                    each.token_at = each.running.request.decide(each.tree, output.logits)
        passed = self._clock()  # only now is a GPU sure to have finished
        for each in work:
            if each.result is None:
                with each.alone():
                    self._commit(each)

        if any(running.drafters for running, _ in batch):
            self.policy.hear_pass(sum(len(it.tokens) for it in rows), context, passed - drafted)
        outcomes = [
            (it.candidates, it.result.token_ids)
            for it in work
            if it.candidates and isinstance(it.result, Chunk)
        ]
        if outcomes:
            self.policy.hear_step(outcomes, passed - start)
        seconds = self._clock() - start
        for each in work:
            each.running.request.count_step(each.tree, seconds, drafted - start, passed - drafted)
        return [it.result for it in work]

    def admit(self, request: Request, others: Iterable[Running]) -> Running:
        """It starts from the longest prefix that is cached, or that one of `others` has read."""
        salt, prefixes = request.options.cache_salt, (it.prefix() for it in others)
        read, shared = self.prefixes.find(salt, request.tokens, prefixes)
        if read:
            cache = read[0].fork(shared)
            features = read[1].fork(cache.length)
        else:
            cache = self.target.new_cache()
            features = HiddenStateCache(list(self._hidden_layers), self.target.info.hidden_size)
        if self._hidden_layers:
            self.features.add(features)
        if not request.stats.first_token_seconds:
            request.stats.cached_tokens = cache.length
        drafters = dict(enumerate(self.drafters))
        if request.prediction:
            drafters[len(self.drafters)] = PredictionDrafter()
        if request.grammar:
            drafters[len(self.drafters) + 1] = GrammarDrafter(request.grammar)
        speculate = request.options.speculate and self.target.info.supports_rollback
        return Running(request, cache, features, drafters if speculate else {})

    def release(self, running: Running) -> None:
        for session in running.sessions.values():
            session.close()
        running.cache.truncate(running.cache.length)
        self.prefixes.put(running.prefix())

    def clear_cache(self) -> None:
        self.prefixes.entries.clear()
        self.clear_drafters()

    def clear_drafters(self) -> None:
        for drafter in self.drafters:
            if clear := getattr(drafter, "clear_cache", None):
                clear()

    def _begin(self, running: Running, rows: int) -> _Work:
        tokens, first = running.request.tokens, running.cache.length
        if rows < running.unread:
            return _Work(running, tokens[first : first + rows], None)
        return _Work(running, tokens[first:-1], DraftTree(tokens[-1]))

    def _draft(self, work: Sequence[_Work], rows: int, context: int) -> None:
        # Drafters start after the first token, so that they never delay it.
        drafting = [
            it
            for it in work
            if it.tree and not it.known and it.running.drafters and it.running.request.generated
        ]
        if drafting:
            batch = [(it.running.request, self._sessions(it.running)) for it in drafting]
            for each, plan in zip(drafting, self.policy.draft(batch, rows, context), strict=True):
                each.candidates, each.tree = plan
                if each.running.cache.pending:  # from drafting with part of the target
                    each.running.cache.keep([])

    def _sessions(self, running: Running) -> dict[int, GuardedSession]:
        if not running.sessions:
            request = running.request
            context = SharingContext(
                prompt=request.prompt,
                prediction=request.prediction,
                vocab_size=self.target.info.vocab_size,
                hidden_states=running.features.of_layer,
                cache_salt=request.options.cache_salt,
                cache=running.cache,
            )
            for index, drafter in running.drafters.items():
                running.sessions[index] = GuardedSession(drafter, context)
                running.sessions[index].commit(request.tokens[len(request.prompt) :])
        return running.sessions

    def _commit(self, work: _Work) -> None:
        assert work.output
        running, known, path = work.running, len(work.known), list[int]()
        if work.tree and work.token_at:
            path, work.result = running.request.verify(work.tree, work.output.logits, work.token_at)
        kept = [*range(known), *(known + node for node in path)]
        if self._hidden_layers:
            running.features.extend(work.output.hidden[:, kept])
        running.cache.keep(kept)
        if isinstance(work.result, Chunk):
            for session in running.sessions.values():
                session.commit(work.result.token_ids)
