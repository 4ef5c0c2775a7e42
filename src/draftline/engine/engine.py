"""The only decoding loop. Plain decoding is an empty draft, and a prompt is rows with no logits."""

import threading
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field

from draftline.backends.model import COMMITTED, PROMPT_ROWS, Cache, Model, Output, Rows
from draftline.backends.prefix import PrefixCache
from draftline.decoding.tree import DraftTree
from draftline.drafters.protocol import DraftContext, Drafter
from draftline.engine.chain import draft_chain
from draftline.engine.guard import GuardedSession
from draftline.engine.request import Request
from draftline.engine.results import Chunk


@dataclass
class Running:
    """A request, and what the engine holds for it."""

    request: Request
    cache: Cache
    sessions: list[GuardedSession] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class _Work:
    """One request's rows in a pass: a chain of known tokens, then the tree if it is reached."""

    rows: Rows
    known: int
    tree: DraftTree | None


class Engine:
    def __init__(
        self,
        target: Model,
        drafters: Sequence[Drafter],
        draft_tokens: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.target, self.drafters, self._draft_tokens = target, drafters, draft_tokens
        self._clock = clock
        self._prefixes: PrefixCache[Cache] = PrefixCache()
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
            outputs = self.target.forward([each.rows for each in work])
            passed = self._clock()
            chunks = [self._commit(*each) for each in zip(batch, work, outputs, strict=True)]
            seconds = self._clock() - start
        for running, each in zip(batch, work, strict=True):
            stats = running.request.stats
            if each.tree and stats.generated_tokens > 1:
                stats.decoded_tokens = stats.generated_tokens - 1
                stats.target_passes += 1
                stats.drafted_tokens += len(each.tree) - 1
                stats.decode_seconds += seconds
                stats.draft_seconds += drafted - start
                stats.target_seconds += passed - drafted
            else:
                stats.first_token_seconds += seconds
        return chunks

    def admit(self, request: Request) -> Running:
        cache, request.stats.cached_tokens = self._prefixes.take(request.prompt)
        cache = cache or self.target.new_cache()
        cache.truncate(request.stats.cached_tokens)
        return Running(request, cache)

    def release(self, running: Running) -> None:
        for session in running.sessions:
            session.close()
        self._prefixes.put(running.request.tokens[: running.cache.length], running.cache)

    def clear_cache(self) -> None:
        self._prefixes.clear()
        for drafter in self.drafters:
            if clear := getattr(drafter, "clear_cache", None):
                clear()

    def _schedule(self, running: Running) -> _Work:
        request, cache = running.request, running.cache
        known = request.tokens[
            cache.length : min(cache.length + PROMPT_ROWS, len(request.tokens) - 1)
        ]
        if len(known) == PROMPT_ROWS:
            return _Work(Rows.chain(cache, known), len(known), None)
        tree = self._draft(running)
        first = len(known)
        parents = [*range(COMMITTED, first - 1), *(first + parent for parent in tree.parents)]
        wanted = range(first, first + len(tree))
        return _Work(Rows(cache, known + tree.tokens, parents, wanted), first, tree)

    def _draft(self, running: Running) -> DraftTree:
        """Drafters start after the first token, so they never delay it."""
        request = running.request
        if not (request.generated and request.options.speculate and self.drafters):
            return DraftTree(request.tokens[-1])
        if not running.sessions:
            context = DraftContext(request.prompt, self.target.info.vocab_size)
            running.sessions = [GuardedSession(drafter, context) for drafter in self.drafters]
            for session in running.sessions:
                session.commit(request.tokens[len(request.prompt) :])
        return draft_chain(request, running.sessions[0], self._draft_tokens)

    def _commit(self, running: Running, work: _Work, output: Output) -> Chunk | None:
        path, chunk = running.request.verify(work.tree, output.logits) if work.tree else ([], None)
        running.cache.keep([*range(work.known), *(work.known + node for node in path)])
        if chunk:
            for session in running.sessions:
                session.commit(chunk.token_ids)
        return chunk
