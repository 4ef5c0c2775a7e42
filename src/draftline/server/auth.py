"""What a request under /v1 must pass before it is parsed: the key, and limits on its body."""

import asyncio
import hmac
from typing import Any

from pydantic_core import from_json
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from draftline.server.errors import ApiError
from draftline.server.responses import error_response

MAX_BODY_BYTES = 8 << 20
MAX_NESTING = 64
_BODY_SECONDS = 60


class AuthMiddleware:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._key = app, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].startswith("/v1"):
            return await self._app(scope, receive, send)
        headers, buffered = Headers(scope=scope), list[Message]()
        try:
            self._check_key(headers)
            if scope["method"] == "POST":
                if (body := await _read_body(headers, receive)) is None:
                    return None
                _check_json(headers, body)
                buffered.append({"type": "http.request", "body": body})
        except ApiError as error:
            return await error_response(error)(scope, receive, send)

        async def replay() -> Message:
            return buffered.pop() if buffered else await receive()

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
        inner = (
            value
            for container in level
            for value in (container.values() if isinstance(container, dict) else container)
        )
        level = [value for value in inner if isinstance(value, dict | list)]
    if level:
        raise ApiError(400, f"the body is nested over {MAX_NESTING} deep; flatten it")
