"""Sends a service's answer through an adapter, whole or as a stream, for as long as the
client is there."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from draftline.server.access_log import record_of
from draftline.server.api import anthropic, ollama
from draftline.server.api.adapter import MAX_ANSWERS, Adapter, Json, check_answers, server_sent
from draftline.server.catalogue import Catalogue, Entry
from draftline.server.errors import ApiError
from draftline.server.events import Accepted, Finished, ServiceRequest, TextPrompts, Tokenized
from draftline.server.lanes import in_lane
from draftline.server.metrics import Metrics
from draftline.server.service import Service
from draftline.text.conversation import Conversation

KEEP_ALIVE_SECONDS = 5
TENANT = "draftline.tenant"
"""The key in a request's scope of the text that keeps its API key's caches apart."""

_EVENT_STREAM = b"text/event-stream; charset=utf-8"
_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


@dataclass
class Dispatcher:
    """What every adapter's routes share."""

    service: Service
    catalogue: Catalogue
    max_queue: int
    default_options: Mapping[str, Any]
    max_tokens: int | None
    metrics: Metrics = field(default_factory=Metrics)
    queued: int = 0
    """Answers that are under way or waiting."""

    def respond(self, adapter: Adapter, model: Entry) -> Response:
        check_answers(adapter, min(MAX_ANSWERS, self.max_queue))
        return _EventResponse(self, adapter, model)

    @contextmanager
    def places_in_queue(self, count: int = 1) -> Iterator[None]:
        if self.queued + count > self.max_queue:
            self.metrics.requests.labels("overloaded").inc()
            raise ApiError(429, "the queue is full; try again shortly", code="queue_full")
        self.queued += count
        try:
            yield
        finally:
            self.queued -= count

    async def context_length(self, model: Entry, keep_alive: float | None = None) -> int:
        """Loads the model, if it is not loaded."""
        return (await self.tokenize(TextPrompts(prompts=[""]), model, keep_alive)).context_length

    async def tokenize(
        self, given: Conversation | TextPrompts, model: Entry, keep_alive: float | None = None
    ) -> Tokenized:
        request = ServiceRequest(
            input=given, options={}, tokenize_only=True, model=model, keep_alive=keep_alive
        )
        (event,) = [event async for event in self.service.answer(request)]
        if isinstance(event, ApiError):
            raise event
        assert isinstance(event, Tokenized)
        return event


def refusal(error: ApiError, path: str) -> JSONResponse:
    """In the shape of the protocol that `path` belongs to."""
    if path.startswith("/api/"):
        return error_response(error, ollama.error_body(error))
    return error_response(
        error, anthropic.error_body(error) if path.startswith("/v1/messages") else error.body()
    )


def error_response(error: ApiError, body: Json) -> JSONResponse:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return JSONResponse(body, error.status, headers)


class _EventResponse(Response):
    def __init__(self, dispatcher: Dispatcher, adapter: Adapter, model: Entry) -> None:
        super().__init__()
        self._dispatcher, self._adapter, self._model = dispatcher, adapter, model
        is_json_lines = isinstance(adapter, ollama.OllamaAdapter)
        self._frame = ollama.json_line if is_json_lines else server_sent
        self._media_type = b"application/x-ndjson" if is_json_lines else _EVENT_STREAM
        self._outcome, self._started = "cancelled", False
        self._last_sent: float | None = None  # in a stream that has been accepted and is not over
        self._finished: list[Finished] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._dispatcher.places_in_queue(self._adapter.answers):
            await self._run(scope, receive, send)

    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        dispatcher = self._dispatcher
        # Little is sent during prefill, so only listening shows at once that a client has gone.
        jobs = self._send(scope, receive, send), _disconnect(receive), self._keep_alive(send)
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            dispatcher.metrics.requests.labels(self._outcome).inc()
            record = record_of(scope)
            record.outcome, record.answers = self._outcome, self._finished
            if self._outcome == "answered":
                dispatcher.metrics.request_time.observe(record.seconds)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _objects(self, tenant: str) -> AsyncGenerator[Json | ApiError, None]:
        try:
            request = await in_lane(self._adapter.request)
            salt = tenant + request.options.get("cache_salt", "")
            options = {**self._dispatcher.default_options, **request.options, "cache_salt": salt}
            cap = self._dispatcher.max_tokens
            request = replace(request, options=options, model=self._model, max_tokens_cap=cap)
            async with aclosing(self._dispatcher.service.answer(request)) as events:
                async for event in events:
                    if isinstance(event, ApiError):
                        raise event
                    if isinstance(event, Accepted | Tokenized):
                        if self._adapter.stream:
                            self._last_sent = time.monotonic()
                            for written in self._adapter.opening():
                                yield written
                        continue
                    if isinstance(event, Finished):
                        self._finished.append(event)
                        self._dispatcher.metrics.record(event)
                    for written in self._adapter.write(event):
                        yield written
        except Exception as error:
            yield ApiError.of(error)

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        adapter, outcome = self._adapter, "answered"
        whole: Response | None = None
        async with aclosing(self._objects(scope.get(TENANT, ""))) as objects:
            async for item in objects:
                if isinstance(item, ApiError):
                    outcome = "refused" if item.status < 500 else "failed"
                    if self._started:
                        await self._send_data(send, self._frame(adapter.failure(item)))
                    else:
                        whole = error_response(item, adapter.error(item))
                elif adapter.stream:
                    await self._send_data(send, self._frame(item))
                else:
                    whole = _whole_response(item)
        self._outcome, self._last_sent = outcome, None
        if whole:
            return await whole(scope, receive, send)
        await send({"type": "http.response.body", "body": adapter.end_of_stream.encode()})

    async def _keep_alive(self, send: Send) -> None:
        """Through a long prefill or a long call, or proxies and clients would give up."""
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS / 5)
            if self._last_sent and time.monotonic() - self._last_sent > KEEP_ALIVE_SECONDS:
                await self._send_data(send, self._adapter.keep_alive())

    async def _send_data(self, send: Send, data: str) -> None:
        self._last_sent = time.monotonic()
        if not self._started:
            self._started = True
            headers = [(b"content-type", self._media_type), *_STREAM_HEADERS]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": data.encode(), "more_body": True})


def _whole_response(body: Json) -> Response:
    """In ASCII, since a model can spell half of a surrogate pair."""
    return Response(
        json.dumps(body, separators=(",", ":"), allow_nan=False), media_type="application/json"
    )


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
