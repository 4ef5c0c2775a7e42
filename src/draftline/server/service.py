"""Answers requests with a model in this process, on one thread that steps for all of them."""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Protocol

from draftline.engine.handles import RequestHandle
from draftline.engine.progress import OnProgress, PrefillProgress
from draftline.engine.results import Chunk, Part, message_of
from draftline.engine.scheduler import Load
from draftline.logger import log
from draftline.runtime import Runtime
from draftline.server.errors import ApiError
from draftline.server.events import Accepted, Event, Prefilling, ServiceRequest, Turn
from draftline.server.lanes import in_lane
from draftline.server.preparation import Answer, Preparer
from draftline.text.conversation import Conversation

MAX_UNSENT_CHUNKS = 512
"""A request is paused while this many of its chunks wait for its client."""

_QUIET_SECONDS = 0.1  # before idle prefill, so that a client that does not pause never waits for it
_SLOW_PREPARATION = 1  # second. A guess is rendered on the engine's thread, in a part of that time

_Delivery = Chunk | PrefillProgress | Exception


class Service(Protocol):
    def answer(self, request: ServiceRequest) -> AsyncGenerator[Event, None]:
        """An error comes last. Closing the generator stops the work."""

    async def loads(self) -> dict[str, Load]:
        """Of each replica that is alive."""


class LocalService:
    def __init__(self, runtime: Runtime) -> None:
        self._scheduler, self._preparer = runtime.scheduler, Preparer(runtime)
        context, budget = runtime.inputs.context_length, runtime.budget.limit / 1e9
        log.info("the context is %d tokens, and the KV budget %.3g GB", context, budget)
        self.context_length = context
        self.is_native = runtime.describe()["backend"] == "native"
        self._work, self._stopping = threading.Event(), False
        self._idle_prefill, self._preparing = runtime.idle_prefill, 0
        self._thread = threading.Thread(target=self._run, name="draftline-engine", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopping = True
        self._work.set()
        self._thread.join()

    @property
    def load(self) -> Load:
        return self._scheduler.load

    async def loads(self) -> dict[str, Load]:
        return {"0": self.load} if self._thread.is_alive() else {}

    async def answer(self, request: ServiceRequest) -> AsyncGenerator[Event, None]:
        arrived, loop = time.perf_counter(), asyncio.get_running_loop()
        queue: asyncio.Queue[tuple[int, _Delivery]] = asyncio.Queue()

        delivered = taken = 0  # each is written by one thread

        def is_active() -> bool:
            return delivered - taken < MAX_UNSENT_CHUNKS

        def deliver(index: int, chunk: _Delivery) -> None:
            nonlocal delivered
            delivered += 1
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(queue.put_nowait, (index, chunk))

        handles: list[RequestHandle] = []
        try:
            if request.tokenize_only:
                yield await in_lane(self._preparer.tokenized, request)
                return
            answers = await self._prepared(request)
            for index, answer in enumerate(answers):
                handle = RequestHandle(answer.request, partial(deliver, index), is_active, queue)
                handles.append(handle)
                if request.reports_progress:
                    handle.on_progress = _both(handle.on_progress, partial(deliver, index))
            is_quick = time.perf_counter() - arrived < _SLOW_PREPARATION
            if is_quick and isinstance(request.input, Conversation):
                self._expect_next_turn(answers[0], handles[0])
            for handle in handles:
                self._scheduler.submit(handle)
            self._work.set()
            yield Accepted()
            unfinished, first_token_times = len(answers), dict[int, float]()
            while unfinished:
                if not queue.empty():  # or a backlog would keep the loop from every other client
                    await asyncio.sleep(0)
                index, chunk = await queue.get()
                taken += 1
                if delivered - taken >= MAX_UNSENT_CHUNKS - 1:  # the engine may have paused it
                    self._work.set()
                if isinstance(chunk, Exception):
                    raise chunk
                if isinstance(chunk, PrefillProgress):
                    yield Prefilling(index, chunk)
                    continue
                now = time.perf_counter()
                if index not in first_token_times:
                    yield answers[index].opened(index)
                first_token = first_token_times.setdefault(index, now)
                delta = answers[index].delta(index, chunk)
                if delta.parts or delta.logprobs or request.every_pass:
                    yield delta
                if chunk.finish_reason:
                    unfinished -= 1
                    finished = answers[index].finished(index, arrived, first_token, now)
                    if isinstance(request.input, Turn):
                        finished = replace(finished, token_ids=[*answers[index].request.tokens])
                    yield finished
        except Exception as error:
            yield ApiError.of(error)
        finally:
            for handle in handles:
                handle.done = True
            self._work.set()

    async def _prepared(self, request: ServiceRequest) -> list[Answer]:
        self._preparing += 1
        try:
            return await in_lane(self._preparer.answers, request)
        finally:
            self._preparing -= 1

    def _expect_next_turn(self, answer: Answer, handle: RequestHandle) -> None:
        """Has the engine's thread hand a chat's whole answer to idle prefill."""
        conversation, deliver, parts = answer.conversation, handle.deliver, list[Part]()
        if not conversation or not conversation.starts_an_answer:
            return

        def collect_and_deliver(chunk: Chunk | Exception) -> None:
            if isinstance(chunk, Chunk):
                parts.extend(chunk.parts)
                if chunk.finish_reason and parts:
                    self._idle_prefill.expect(conversation, handle.request, message_of(parts))
            deliver(chunk)

        handle.deliver = collect_and_deliver

    def _run(self) -> None:
        while not self._stopping:
            if self._work.wait(_QUIET_SECONDS if self._idle_prefill.guesses else None):
                self._work.clear()
                self._scheduler.run_until(lambda: self._scheduler.idle or self._stopping)
            else:
                self._idle_prefill.run(until=lambda: self._work.is_set() or self._preparing)


def _both(first: OnProgress, second: OnProgress) -> OnProgress:
    def report(progress: PrefillProgress) -> None:
        first(progress)
        second(progress)

    return report
