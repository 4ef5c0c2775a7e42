"""Sends a service's answer, whole or as server-sent events, for as long as the client is there."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import Response
from fastapi.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from draftline.server.auth import error_response
from draftline.server.errors import ApiError
from draftline.server.figures import Report
from draftline.server.metrics import Metrics
from draftline.server.service import Event

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Queue:
    """Counts the answers that are under way or waiting."""

    def __init__(self, most: int) -> None:
        self.most, self.length = most, 0


class Answering(Response):
    def __init__(
        self,
        events: AsyncGenerator[Event, None],
        stream: bool,
        answers: int,
        queue: Queue,
        metrics: Metrics,
    ) -> None:
        super().__init__()
        self._events, self._stream, self._answers = events, stream, answers
        self._queue, self._metrics = queue, metrics
        self._outcome, self._started = "cancelled", False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        queue = self._queue
        if queue.length + self._answers > queue.most:
            self._metrics.requests.labels("overloaded").inc()
            error = ApiError(429, "the queue is full; try again shortly", code="queue_full")
            return await error_response(error)(scope, receive, send)
        queue.length += self._answers
        # Nothing is sent while a prompt is read, so only listening shows that a client has gone.
        tasks = [
            asyncio.create_task(it) for it in (self._send(scope, receive, send), _gone(receive))
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            queue.length -= self._answers
            self._metrics.requests.labels(self._outcome).inc()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        outcome, whole = "answered", None
        async with aclosing(self._events) as events:
            async for event in events:
                if isinstance(event, Report):
                    self._metrics.record(event)
                elif isinstance(event, ApiError):
                    outcome = "refused" if event.status < 500 else "failed"
                    if self._started:
                        await self._send_data(send, json.dumps(event.body()))
                    else:
                        whole = error_response(event)
                elif self._stream:
                    await self._send_data(send, json.dumps(event))
                else:
                    whole = JSONResponse(event)
        self._outcome = outcome
        if whole:
            return await whole(scope, receive, send)
        await self._send_data(send, "[DONE]")
        await send({"type": "http.response.body"})

    async def _send_data(self, send: Send, data: str) -> None:
        if not self._started:
            self._started = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        body = f"data: {data}\n\n".encode()
        await send({"type": "http.response.body", "body": body, "more_body": True})


async def _gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
