"""Continuous batching: which requests are in each pass, and how much of a prompt each prefills.

It has no thread. Whichever caller is waiting for output runs the next step, for everyone.
"""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakSet

from draftline.backends.cache.hashed_text import PAGE_TOKENS
from draftline.engine.engine import Engine
from draftline.engine.handles import (
    MAX_RUNNING,
    RequestHandle,
    is_crowded_out,
    largest_group,
    places_taken,
)
from draftline.engine.kv_budget import KvBudget
from draftline.engine.results import Chunk
from draftline.engine.sequence import Sequence
from draftline.errors import DraftlineError

_STEPS_PER_CHECK = 16  # of the memory, while every request is decoding and there is room

_schedulers: "WeakSet[Scheduler]" = WeakSet()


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
        self._handles: list[RequestHandle] = []  # oldest first
        self._full = False  # the oldest that waits did not fit, and nothing has left since
        self._preemptions = self._unchecked_steps = 0
        # Ctrl-C could leave a Condition held, whose entry and exit are Python, but not a bare lock.
        self._lock, self._busy = threading.RLock(), False
        self._change = threading.Condition(self._lock)
        self.load = Load(kv_budget_bytes=budget.limit)
        """Any thread may read it. Its bytes may be a few steps old."""
        self._forked_in_step = False
        _schedulers.add(self)

    @property
    def idle(self) -> bool:
        """Whether a step would have nothing to do."""
        due = (handle.done or handle.is_active() for handle in self._handles)
        return not self._arrivals and not any(due)

    def submit(self, handle: RequestHandle) -> None:
        self._arrivals.append(handle)

    def cancel(self, handle: RequestHandle) -> None:
        """It never waits, since the garbage collector may call it in the middle of a step."""
        handle.done = True
        self._run_alone(lambda: None, unless=lambda: self._busy)

    def run_until(self, done: Callable[[], object]) -> None:
        while not done():
            self._run_alone(self._step, unless=done)

    def clear_cache(self) -> None:
        self.between_steps(self._engine.clear_cache, unless=lambda: False)

    def between_steps(self, work: Callable[[], None], unless: Callable[[], object]) -> None:
        """Does other `work` with the engine, unless that stops mattering during the wait."""

        def run() -> None:
            self._unchecked_steps = 0  # the memory in use may change
            work()

        self._run_alone(run, unless)

    def after_fork(self) -> None:
        """A child has none of the other threads. One that was in a step has left the caches half
        written and the back end's locks held."""
        self._lock, self._forked_in_step = threading.RLock(), self._busy
        self._change = threading.Condition(self._lock)

    def _run_alone(self, work: Callable[[], None], unless: Callable[[], object]) -> None:
        """Does `work` with sole use of the engine, unless that stops mattering during the wait."""
        if self._forked_in_step and not unless():
            raise DraftlineError(
                "this process was forked while the model was generating; load the model again "
                "here, or start the process with spawn"
            )
        acquired = False
        try:
            with self._lock:
                while self._busy and not unless():
                    self._change.wait()
                if unless():
                    return
                self._busy = acquired = True
            work()
        finally:
            if acquired:
                with self._lock:
                    try:
                        self._tidy()
                    finally:
                        self._busy = False
                        self._change.notify_all()

    def _tidy(self) -> None:
        for handle in self._handles:
            if handle.done:
                self._unchecked_steps = 0
        if self._unchecked_steps and not self._arrivals:
            return
        self._unchecked_steps = 0
        while self._arrivals:
            self._handles.append(self._arrivals[0])
            self._arrivals.popleft()
        if finished := [handle for handle in self._handles if handle.done]:
            self._handles = [handle for handle in self._handles if handle not in finished]
            for handle in finished:
                self._release(handle)
            self._full = False
            self._budget.trim()
        running, budget = self._running(), self._budget
        held = sum(seq.cache.nbytes for seq in running)
        waiting = len(self._handles) - len(running)
        self.load = Load(len(running), waiting, self._preemptions, budget.used, held, budget.limit)

    def _running(self) -> list[Sequence]:
        return [handle.sequence for handle in self._handles if handle.sequence]

    def _release(self, handle: RequestHandle) -> None:
        seq, handle.sequence = handle.sequence, None
        if seq:
            self._unchecked_steps = 0
            self._engine.release(seq)

    def _step(self) -> None:
        self._tidy()
        handles = [handle for handle in self._handles if handle.is_active()]
        if self._unchecked_steps and handles:
            self._unchecked_steps -= 1
            return self._run(dict.fromkeys(handles, 1))
        while not self._has_room(handles) and self._preempt_one(handles):
            self._full = True
        batch = {
            handle: 1 for handle in handles if handle.sequence and handle.sequence.uncomputed == 1
        }
        # A smaller chunk keeps decoding requests moving while a prompt is prefilled.
        info = self._engine.target.info
        tokens = info.prefill_chunk // 3 if batch and info.supports_rollback else info.prefill_chunk
        batch |= self._schedule_prefills(
            handles, [handle for handle in handles if handle not in batch], tokens
        )
        # A request that was admitted just now may have displaced one that was in the batch.
        if batch := {handle: count for handle, count in batch.items() if handle.sequence}:
            self._run(batch)
        self._tidy()
        decoding = [seq for seq in self._running() if seq.uncomputed == 1]
        if len(decoding) == len(self._handles) and self._budget.has_room(
            decoding, _STEPS_PER_CHECK
        ):
            self._unchecked_steps = _STEPS_PER_CHECK - 1

    def _has_room(self, handles: list[RequestHandle]) -> bool:
        return self._budget.make_room(handle.sequence for handle in handles if handle.sequence)

    def _preempt_one(self, handles: list[RequestHandle]) -> bool:
        """One whose client has stalled, or else the newest of the largest group. The last one
        always stays."""
        held = [handle for handle in self._handles if handle.sequence]
        stalled = [handle for handle in held if handle not in handles]
        if not stalled and len(held) < 2:
            return False
        self._release(stalled[-1] if stalled else largest_group(held)[-1])
        self._preemptions += 1
        return True

    def _schedule_prefills(
        self, handles: list[RequestHandle], prefills: list[RequestHandle], tokens: int
    ) -> dict[RequestHandle, int]:
        """Shares out `tokens`. The shortest prompt may take half, so that it need not wait behind a
        long one, and the rest go to the oldest."""
        scheduled: dict[RequestHandle, int] = {}
        if len(prefills) > 1 and self._engine.target.info.supports_rollback:
            shortest = min(prefills, key=lambda handle: handle.uncomputed)
            earlier = prefills[: prefills.index(shortest)]
            is_in_turn = all(other.sequence or not self._full for other in earlier)
            if earlier and (is_in_turn or is_crowded_out(handles, shortest)):
                self._schedule_prefill(handles, shortest, earlier[:1], tokens // 2, scheduled)
        for handle in prefills:
            if (left := tokens - sum(scheduled.values())) > 0:
                others = [other for other in scheduled if other is not handle]
                self._schedule_prefill(handles, handle, others, left, scheduled)
        return scheduled

    def _schedule_prefill(
        self,
        handles: list[RequestHandle],
        handle: RequestHandle,
        prefilling: list[RequestHandle],
        tokens: int,
        scheduled: dict[RequestHandle, int],
    ) -> None:
        if handle.sequence or (
            not any(_shares_prefix(other, handle) for other in prefilling)
            and self._admit(handles, handle)
        ):
            scheduled[handle] = min(scheduled.get(handle, 0) + tokens, handle.uncomputed)

    def _admit(self, handles: list[RequestHandle], handle: RequestHandle) -> bool:
        others = [other for other in handles if other.sequence]
        must_wait = self._full and not is_crowded_out(others, handle)
        if handle.done or (others and (must_wait or places_taken(others, handle) >= MAX_RUNNING)):
            return False
        displaces = False
        try:
            handle.sequence = self._engine.admit(handle.request, self._running())
        except Exception as error:
            self._deliver(handle, error)
            return False
        while not self._has_room(handles):
            if any(other.sequence and other not in handles for other in self._handles):
                self._preempt_one(handles)
            elif is_crowded_out(others, handle):
                displaces = self._preempt_one(handles)
            elif others:
                handle.sequence, self._full = None, True
                handle.may_displace &= not displaces
                return False
            else:
                break
        self._full = displaces
        handle.report_progress()
        return True

    def _run(self, batch: dict[RequestHandle, int]) -> None:
        try:
            results = self._engine.step(
                [(handle.sequence, count) for handle, count in batch.items() if handle.sequence]
            )
        except BaseException as error:
            self._recover(batch, error)
            return
        for handle, result in zip(batch, results, strict=True):
            if not handle.delivered:
                handle.report_progress()
            if result is not None:
                self._deliver(handle, result)

    def _recover(self, batch: dict[RequestHandle, int], error: BaseException) -> None:
        """After a step that failed as a whole, each runs alone, to find whose fault it was."""
        for handle in batch:
            self._release(handle)
            if len(batch) == 1 and isinstance(error, Exception):
                self._deliver(handle, error)
            elif handle.delivered != handle.request.generated:
                self._deliver(
                    handle, DraftlineError("a step was interrupted; make the request again")
                )
        if not isinstance(error, Exception):
            raise error
        for handle, tokens in batch.items():
            if self._admit([handle], handle):
                self._run({handle: min(tokens, handle.uncomputed)})

    def _deliver(self, handle: RequestHandle, result: Chunk | Exception) -> None:
        handle.delivered = handle.request.generated
        if not handle.done:
            handle.done = isinstance(result, Exception) or result.finish_reason is not None
            handle.deliver(result)


def _shares_prefix(earlier: RequestHandle, handle: RequestHandle) -> bool:
    """Whether `earlier` has yet to prefill much of `handle`'s prompt, so that waiting pays.
    A wait can be timed, so it compares only whole pages or a whole prompt, as the cache does."""
    length = len(earlier.request.tokens)
    end = length - earlier.uncomputed + 16
    if end >= len(handle.request.tokens) or end > length:
        return False
    shared = earlier.request.text.shared_length(handle.request.text)
    return shared >= min(end + -end % PAGE_TOKENS, length)


def _after_fork() -> None:
    for scheduler in _schedulers:
        scheduler.after_fork()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
