"""The only decoding loop. Plain decoding is an empty draft, and a prompt is rows with no logits."""

import threading
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field

from draftline.backends.model import COMMITTED, Cache, Model, Output, Rows
from draftline.backends.prefix import PrefixCache
from draftline.decoding.tree import DraftTree
from draftline.drafters.prediction import PredictionDrafter
from draftline.drafters.protocol import DraftContext, Drafter
from draftline.engine.features import Features, layers_wanted
from draftline.engine.guard import GuardedSession
from draftline.engine.planning.candidates import Candidates
from draftline.engine.planning.policy import Policy
from draftline.engine.request import Request
from draftline.engine.results import Chunk


@dataclass
class Running:
    """A request, and what the engine holds for it."""

    request: Request
    cache: Cache
    features: Features
    drafters: Sequence[Drafter]
    sessions: list[GuardedSession] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class _Work:
    """One request's rows in a pass: a chain of known tokens, then the tree if it is reached."""

    rows: Rows
    known: int
    tree: DraftTree | None = None
    candidates: Candidates | None = None


class Engine:
    def __init__(
        self, target: Model, drafters: Sequence[Drafter], policy: Policy, clock: Callable[[], float]
    ) -> None:
        self.target, self.drafters, self._policy, self._clock = target, drafters, policy, clock
        self._hidden_layers = layers_wanted(drafters, target.info)
        self._prefixes: PrefixCache[tuple[Cache, Features]] = PrefixCache()
        self._stepping = threading.Lock()

    def run(self, request: Request) -> Generator[Chunk, None, None]:
        running = self.admit(request)
        try:
            while not request.finish_reason:
                (chunk,) = self.step([running])
                if chunk and not chunk.finish_reason:
                    yield chunk
        finally:
            self.release(running)
        if chunk:
            yield chunk

    def step(self, batch: Sequence[Running]) -> list[Chunk | None]:
        """Advances each request by one pass. One that is still reading its prompt gives None."""
        with self._stepping:
            start = self._clock()
            work = [self._schedule(running) for running in batch]
            drafted = self._clock()
            outputs = self.target.forward([it.rows for it in work], [*self._hidden_layers.values()])
            passes = list(zip(batch, work, outputs, strict=True))
            tokens = [
                it.request.decide(w.tree, out.logits) if w.tree else None for it, w, out in passes
            ]
            passed = self._clock()  # only now is a GPU sure to have finished
            chunks = [self._commit(*it, at) for it, at in zip(passes, tokens, strict=True)]

            if any(running.drafters for running in batch):
                rows = sum(len(it.rows.tokens) for it in work)
                self._policy.hear_pass(rows, sum(it.cache.length for it in batch), passed - drafted)
            for each, chunk in zip(work, chunks, strict=True):
                if each.candidates and chunk:
                    self._policy.hear_step(each.candidates, chunk.token_ids, passed - start)
            seconds = self._clock() - start
            for running, each in zip(batch, work, strict=True):
                running.request.count_step(each.tree, seconds, drafted - start, passed - drafted)
            return chunks

    def admit(self, request: Request) -> Running:
        kept, shared = self._prefixes.take(request.prompt)
        cache, features = kept or (
            self.target.new_cache(),
            Features(list(self._hidden_layers), self.target.info.hidden_size),
        )
        cache.truncate(shared)
        features.length = request.stats.cached_tokens = cache.length
        drafters = [*self.drafters, PredictionDrafter()] if request.prediction else self.drafters
        speculate = request.options.speculate and self.target.info.rewinds
        return Running(request, cache, features, drafters if speculate else ())

    def release(self, running: Running) -> None:
        for session in running.sessions:
            session.close()
        read = running.request.tokens[: running.cache.length]
        self._prefixes.put(read, (running.cache, running.features))

    def clear_cache(self) -> None:
        self._prefixes.clear()
        for drafter in self.drafters:
            if clear := getattr(drafter, "clear_cache", None):
                clear()

    def _schedule(self, running: Running) -> _Work:
        request, cache = running.request, running.cache
        known = request.tokens[cache.length : -1]
        if len(known) >= (most := self.target.info.prompt_rows):
            return _Work(Rows.chain(cache, known[:most]), most)
        candidates, tree = None, DraftTree(request.tokens[-1])
        if running.drafters and request.generated:  # so that they never delay the first token
            candidates, tree = self._policy.draft(request, self._sessions(running))
        first = len(known)
        parents = [*range(COMMITTED, first - 1), *(first + parent for parent in tree.parents)]
        wanted = range(first, first + len(tree))
        return _Work(Rows(cache, known + tree.tokens, parents, wanted), first, tree, candidates)

    def _sessions(self, running: Running) -> list[GuardedSession]:
        if not running.sessions:
            request = running.request
            context = DraftContext(
                prompt=request.prompt,
                prediction=request.prediction,
                vocab_size=self.target.info.vocab_size,
                hidden_states=running.features.of_layer,
            )
            for drafter in running.drafters:
                running.sessions.append(GuardedSession(drafter, context))
                running.sessions[-1].commit(request.tokens[len(request.prompt) :])
        return running.sessions

    def _commit(
        self, running: Running, work: _Work, output: Output, token_at: Callable[[int], int] | None
    ) -> Chunk | None:
        path: list[int] = []
        chunk = None
        if work.tree and token_at:
            path, chunk = running.request.verify(work.tree, output.logits, token_at)
        kept = [*range(work.known), *(work.known + node for node in path)]
        if self._hidden_layers:
            running.features.extend(output.hidden[:, kept])
        running.cache.keep(kept)
        if chunk:
            for session in running.sessions:
                session.commit(chunk.token_ids)
        return chunk
