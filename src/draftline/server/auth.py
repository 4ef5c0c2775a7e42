"""What a request under /v1 must pass before it is parsed: the key, and limits on its body."""

import asyncio
import hmac
from typing import Any

from fastapi.responses import JSONResponse
from pydantic_core import from_json
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from draftline.server.errors import ApiError
from draftline.server.schema import MAX_BODY_BYTES, MAX_NESTING

_BODY_SECONDS = 60


def error_response(error: ApiError) -> JSONResponse:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return JSONResponse(error.body(), error.status, headers)


class AuthMiddleware:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._key = app, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].startswith("/v1"):
            return await self._app(scope, receive, send)
        headers, unread = Headers(scope=scope), list[Message]()
        try:
            self._check_key(headers)
            if scope["method"] == "POST":
                if (body := await _read_body(headers, receive)) is None:
                    return None
                _check_json(headers, body)
                unread.append({"type": "http.request", "body": body})
        except ApiError as error:
            return await error_response(error)(scope, receive, send)

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, send)

    def _check_key(self, headers: Headers) -> None:
        if self._key is None:
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        right = hmac.compare_digest(key.strip().encode("latin-1"), self._key.strip().encode())
        if scheme.lower() != "bearer" or not right:
            message = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
            raise ApiError(401, message, code="invalid_api_key")


async def _read_body(headers: Headers, receive: Receive) -> bytes | None:
    """None if the client has gone."""
    too_large = ApiError(413, f"the body is over {MAX_BODY_BYTES >> 20} MiB; send less")
    if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body, more = bytearray(), True
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            while more:
                message = await receive()
                if message["type"] == "http.disconnect":
                    return None
                body += message.get("body", b"")
                more = message.get("more_body", False)
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"the body took over {_BODY_SECONDS} s to arrive; try again") from None
    return bytes(body).removeprefix(b"\xef\xbb\xbf")


def _check_json(headers: Headers, body: bytes) -> None:
    # Any web page may post other types to a server on this machine, without the browser asking.
    if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(400, "the body must be JSON; send Content-Type: application/json")
    try:
        level: list[Any] = [from_json(body, allow_inf_nan=False)]
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON ({error}); mend it") from None
    if not isinstance(level[0], dict):
        raise ApiError(400, "the body must be a JSON object")
    for _ in range(MAX_NESTING):
        inner = (it for each in level for it in (each.values() if isinstance(each, dict) else each))
        level = [it for it in inner if isinstance(it, dict | list)]
    if level:
        raise ApiError(400, f"the body is nested over {MAX_NESTING} deep; flatten it")
