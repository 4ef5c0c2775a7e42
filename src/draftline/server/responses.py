"""Sends a service's answer through an adapter, whole or as server-sent events, for as long as the
client is there."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field

from fastapi import Response
from fastapi.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from draftline.server.api.adapter import MAX_ANSWERS, Adapter, Json, check_answers
from draftline.server.errors import ApiError
from draftline.server.events import Finished
from draftline.server.metrics import Metrics
from draftline.server.service import Service

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


@dataclass
class Dispatcher:
    """What every adapter's routes share."""

    service: Service
    names: tuple[str, ...]
    max_queue: int
    metrics: Metrics = field(default_factory=Metrics)
    queued: int = 0
    """Answers that are under way or waiting."""

    def served_name(self, name: str | None) -> str:
        if name and name not in self.names:
            message = f"the model {name:.200} is not served here; ask for {self.names[0]}"
            raise ApiError(404, message, "model", "model_not_found")
        return name or self.names[0]

    def respond(self, adapter: Adapter) -> Response:
        check_answers(adapter, min(MAX_ANSWERS, self.max_queue))
        return _EventResponse(self, adapter)


def error_response(error: ApiError, body: Json | None = None) -> JSONResponse:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return JSONResponse(body or error.body(), error.status, headers)


class _EventResponse(Response):
    def __init__(self, dispatcher: Dispatcher, adapter: Adapter) -> None:
        super().__init__()
        self._dispatcher, self._adapter = dispatcher, adapter
        self._outcome, self._started = "cancelled", False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        dispatcher, answers = self._dispatcher, self._adapter.answers
        if dispatcher.queued + answers > dispatcher.max_queue:
            dispatcher.metrics.requests.labels("overloaded").inc()
            error = ApiError(429, "the queue is full; try again shortly", code="queue_full")
            return await error_response(error, self._adapter.error(error))(scope, receive, send)
        dispatcher.queued += answers
        # Nothing is sent during prefill, so only listening shows that a client has gone.
        jobs = self._send(scope, receive, send), _disconnect(receive)
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            dispatcher.queued -= answers
            dispatcher.metrics.requests.labels(self._outcome).inc()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _objects(self) -> AsyncGenerator[Json | ApiError, None]:
        try:
            request = await asyncio.to_thread(self._adapter.request)
            async with aclosing(self._dispatcher.service.answer(request)) as events:
                async for event in events:
                    if isinstance(event, ApiError):
                        raise event
                    if isinstance(event, Finished):
                        self._dispatcher.metrics.record(event)
                    for written in self._adapter.write(event):
                        yield written
        except Exception as error:
            yield ApiError.of(error)

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        adapter, outcome, whole = self._adapter, "answered", None
        async with aclosing(self._objects()) as objects:
            async for item in objects:
                if isinstance(item, ApiError):
                    outcome = "refused" if item.status < 500 else "failed"
                    if self._started:
                        await self._send_data(send, json.dumps(adapter.error(item)))
                    else:
                        whole = error_response(item, adapter.error(item))
                elif adapter.stream:
                    await self._send_data(send, json.dumps(item))
                else:
                    whole = JSONResponse(item)
        self._outcome = outcome
        if whole:
            return await whole(scope, receive, send)
        await self._send_data(send, adapter.end_of_stream)
        await send({"type": "http.response.body"})

    async def _send_data(self, send: Send, data: str) -> None:
        if not self._started:
            self._started = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        body = f"data: {data}\n\n".encode()
        await send({"type": "http.response.body", "body": body, "more_body": True})


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
