"""Answers requests with a model in this process, on one thread that steps for all of them."""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import partial
from typing import Protocol

from draftline.engine.results import Chunk
from draftline.engine.scheduler import Load, RequestHandle
from draftline.llm import LLM
from draftline.server import figures
from draftline.server.choices import Choice, Json
from draftline.server.errors import ApiError
from draftline.server.reply import Reply
from draftline.server.schema import Chat, Completion
from draftline.server.translation import Translation

Event = Json | figures.Report | ApiError


class Service(Protocol):
    def answer(self, body: Chat | Completion, model: str) -> AsyncGenerator[Event, None]:
        """Yields the objects of a stream, or the one of a whole reply, and a report on each answer
        as it ends. An error comes last. Closing it stops the work."""

    async def loads(self) -> dict[str, Load]:
        """Of each replica that is alive."""


class LocalService:
    def __init__(self, llm: LLM) -> None:
        self._scheduler, self._translation = llm._scheduler, Translation(llm._intake)
        self._work, self._stopping = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="draftline-engine", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopping = True
        self._work.set()
        self._thread.join()

    async def loads(self) -> dict[str, Load]:
        return {"0": self._scheduler.load} if self._thread.is_alive() else {}

    async def answer(self, body: Chat | Completion, model: str) -> AsyncGenerator[Event, None]:
        arrived, loop = time.monotonic(), asyncio.get_running_loop()
        queue: asyncio.Queue[tuple[int, Chunk | Exception]] = asyncio.Queue()

        def deliver(index: int, chunk: Chunk | Exception) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(queue.put_nowait, (index, chunk))

        jobs: list[RequestHandle] = []
        try:
            choices = await asyncio.to_thread(self._choices, body)
            for index, choice in enumerate(choices):
                jobs.append(RequestHandle(choice.request, partial(deliver, index)))
                self._scheduler.submit(jobs[-1])
            self._work.set()
            reply, left, firsts = Reply(body, model, choices), len(jobs), dict[int, float]()
            for event in reply.opening():
                yield event
            while left:
                index, chunk = await queue.get()
                if isinstance(chunk, Exception):
                    raise chunk
                first = firsts.setdefault(index, time.monotonic())
                if chunk.finish_reason:
                    left -= 1
                    times = first - arrived, time.monotonic() - first
                    yield figures.Report.of(jobs[index].request, *times)
                for event in reply.advance(index, chunk, last=not left):
                    yield event
        except Exception as error:
            yield ApiError.of(error)
        finally:
            for job in jobs:
                job.over = True
            self._work.set()

    def _choices(self, body: Chat | Completion) -> list[Choice]:
        translation = self._translation
        return translation.chat(body) if isinstance(body, Chat) else translation.completion(body)

    def _run(self) -> None:
        while not self._stopping:
            self._work.wait()
            self._work.clear()
            self._scheduler.run_until(lambda: self._scheduler.idle or self._stopping)
