"""Continuous batching: which requests are in each pass, and how much of a prompt each reads.

It has no thread. Whichever caller is waiting for output runs the next step, for everyone.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from draftline.backends.prefix_cache import shared_length
from draftline.engine.engine import Engine, Running
from draftline.engine.kv_budget import KvBudget
from draftline.engine.request import Request
from draftline.engine.results import Chunk
from draftline.errors import DraftlineError

MAX_RUNNING = 64


@dataclass(eq=False)
class RequestHandle:
    request: Request
    deliver: Callable[[Chunk | Exception], None]
    """Called in the thread that runs the step. An error or a finish reason comes last."""
    wanted: Callable[[], bool] = lambda: True
    """Whether to advance it now."""
    running: Running | None = None
    delivered: int = 0
    over: bool = False


class Load(NamedTuple):
    running: int = 0
    waiting: int = 0
    preemptions: int = 0
    kv_bytes: int = 0
    kv_request_bytes: int = 0
    kv_budget_bytes: int = 0


class Scheduler:
    def __init__(self, engine: Engine, budget: KvBudget) -> None:
        self._engine, self._budget = engine, budget
        self._arrivals: deque[RequestHandle] = deque()
        self._jobs: list[RequestHandle] = []  # oldest first
        self._full = False  # the oldest that waits did not fit, and nothing has left since
        self._preemptions = 0
        self._change, self._busy = threading.Condition(), False
        self.load = Load(kv_budget_bytes=budget.limit)
        """As of the last step. Any thread may read it."""

    @property
    def idle(self) -> bool:
        return not self._jobs and not self._arrivals

    def submit(self, job: RequestHandle) -> None:
        self._arrivals.append(job)

    def cancel(self, job: RequestHandle) -> None:
        """It never waits, since the garbage collector may call it in the middle of a step."""
        job.over = True
        with self._turn(unless=lambda: self._busy):
            pass

    def run_until(self, done: Callable[[], object]) -> None:
        while not done():
            with self._turn(unless=done) as ours:
                if ours:
                    self._step()

    def clear_cache(self) -> None:
        with self._turn(unless=lambda: False):
            self._engine.clear_cache()

    @contextmanager
    def _turn(self, unless: Callable[[], object]) -> Iterator[bool]:
        """Waits for sole use of the engine, unless that stops mattering first."""
        ours = False
        try:
            with self._change:
                self._change.wait_for(lambda: unless() or not self._busy)
                if not unless():
                    self._busy = ours = True
            yield ours
        finally:
            if ours:
                with self._change:
                    try:
                        self._tidy()
                    finally:
                        self._busy = False
                        self._change.notify_all()

    def _tidy(self) -> None:
        while self._arrivals:
            self._jobs.append(self._arrivals[0])
            self._arrivals.popleft()
        if over := [job for job in self._jobs if job.over]:
            self._jobs = [job for job in self._jobs if job not in over]
            for job in over:
                self._release(job)
            self._full = False
            self._budget.trim()
        running, budget = self._running(), self._budget
        held = sum(it.cache.nbytes for it in running)
        waiting = len(self._jobs) - len(running)
        self.load = Load(len(running), waiting, self._preemptions, budget.used, held, budget.limit)

    def _running(self) -> list[Running]:
        return [job.running for job in self._jobs if job.running]

    def _release(self, job: RequestHandle) -> None:
        running, job.running = job.running, None
        if running:
            self._engine.release(running)

    def _step(self) -> None:
        self._tidy()
        jobs = [job for job in self._jobs if job.wanted()]
        while not self._has_room(jobs) and self._preempt_one(jobs):
            self._full = True
        batch = {job: 1 for job in jobs if job.running and job.running.unread == 1}
        # Streams go on at a fair pace while a prompt is read.
        info = self._engine.target.info
        rows = info.prefill_chunk // 3 if batch and info.supports_rollback else info.prefill_chunk
        batch |= self._prompts(jobs, [job for job in jobs if job not in batch], rows)
        if batch:
            self._run(batch)

    def _has_room(self, jobs: list[RequestHandle]) -> bool:
        return self._budget.make_room(job.running for job in jobs if job.running)

    def _preempt_one(self, jobs: list[RequestHandle]) -> bool:
        """One that nobody is reading, or else the newest. The last one always stays."""
        held = [job for job in self._jobs if job.running]
        unread = [job for job in held if job not in jobs]
        if not unread and len(held) < 2:
            return False
        self._release((unread or held)[-1])
        self._preemptions += 1
        return True

    def _prompts(
        self, jobs: list[RequestHandle], unread: list[RequestHandle], rows: int
    ) -> dict[RequestHandle, int]:
        """Shares out `rows`. The shortest prompt may take half, so that it need not wait behind a
        long one, and the rest go to the oldest."""
        given: dict[RequestHandle, int] = {}
        if len(unread) > 1 and self._engine.target.info.supports_rollback:
            shortest = min(unread, key=_tokens_left)
            earlier = unread[: unread.index(shortest)]
            if earlier and all(it.running or not self._full for it in earlier):
                self._offer(jobs, shortest, earlier[:1], rows // 2, given)
        for job in unread:
            if (left := rows - sum(given.values())) > 0:
                self._offer(jobs, job, [it for it in given if it is not job], left, given)
        return given

    def _offer(
        self,
        jobs: list[RequestHandle],
        job: RequestHandle,
        reading: list[RequestHandle],
        rows: int,
        given: dict[RequestHandle, int],
    ) -> None:
        if job.running or (
            not any(_will_help(it, job) for it in reading) and self._admit(jobs, job)
        ):
            given[job] = min(given.get(job, 0) + rows, _tokens_left(job))

    def _admit(self, jobs: list[RequestHandle], job: RequestHandle) -> bool:
        others = [it for it in jobs if it.running]
        if job.over or (others and (self._full or len(others) >= MAX_RUNNING)):
            return False
        try:
            job.running = self._engine.admit(job.request, self._running())
        except Exception as error:
            self._deliver(job, error)
            return False
        while not self._has_room(jobs):
            if any(it.running and it not in jobs for it in self._jobs):
                self._preempt_one(jobs)
            elif others:
                job.running, self._full = None, True
                return False
            else:
                break
        self._full = False
        return True

    def _run(self, batch: dict[RequestHandle, int]) -> None:
        try:
            results = self._engine.step(
                [(job.running, n) for job, n in batch.items() if job.running]
            )
        except BaseException as error:
            self._recover(batch, error)
            return
        for job, result in zip(batch, results, strict=True):
            if result is not None:
                self._deliver(job, result)

    def _recover(self, batch: dict[RequestHandle, int], error: BaseException) -> None:
        """After a step that failed as a whole, each runs alone, to find whose fault it was."""
        for job in batch:
            self._release(job)
            if len(batch) == 1 and isinstance(error, Exception):
                self._deliver(job, error)
            elif job.delivered != job.request.generated:
                self._deliver(job, DraftlineError("a step was interrupted; make the request again"))
        if not isinstance(error, Exception):
            raise error
        for job, rows in batch.items():
            if self._admit([job], job):
                self._run({job: min(rows, _tokens_left(job))})

    def _deliver(self, job: RequestHandle, result: Chunk | Exception) -> None:
        job.delivered = job.request.generated
        if not job.over:
            job.over = isinstance(result, Exception) or result.finish_reason is not None
            job.deliver(result)


def _tokens_left(job: RequestHandle) -> int:
    return job.running.unread if job.running else len(job.request.tokens)


def _will_help(reader: RequestHandle, job: RequestHandle) -> bool:
    """Whether `reader` has yet to read much of `job`'s prompt, which can then be shared."""
    ours, theirs = job.request, reader.request
    if ours.options.cache_salt != theirs.options.cache_salt:
        return False
    read = len(theirs.tokens) - _tokens_left(reader)
    return shared_length(ours.tokens[:-1], theirs.tokens) - read >= 16
