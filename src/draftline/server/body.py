"""Reads a request's JSON body within its limits, and parses it once, off the event loop."""

import asyncio
import re
from collections.abc import Callable, Coroutine
from typing import Any, get_type_hints

import numpy as np
from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json
from starlette.requests import ClientDisconnect

from draftline.server.api.adapter import MAX_STRUCTURE
from draftline.server.errors import ApiError
from draftline.server.lanes import body_bytes, in_lane

MAX_BODY_BYTES = 8 << 20
MAX_NESTING = 64

_BODY_SECONDS = 60
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}:'))
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_LONE_SURROGATE = re.compile(
    rb"\\ud(?:[89ab][0-9a-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab]..\\ud)[c-f][0-9a-f]{2})", re.IGNORECASE
)


class JsonRoute(APIRoute):
    """For an endpoint whose one parameter is `body`, of a type with an `of` method to validate it.
    FastAPI still describes it in /openapi.json, but would validate it on the event loop."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        endpoint, validate = self.endpoint, get_type_hints(self.endpoint)["body"].of

        async def handle(request: Request) -> Response:
            data = await _read(request)
            body_bytes.set(len(data))
            body = await in_lane(lambda: validate(parse(data)))
            response: Response = await endpoint(body)
            return response

        return handle


def parse(data: bytes) -> dict[str, Any]:
    _check_structure(data)
    if _SURROGATE.search(data):  # a JavaScript client can cut a text in the midst of a pair
        data = _LONE_SURROGATE.sub(rb"\\ufffd", data.replace(b"\\\\", rb"\u005c"))
    try:
        value = from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON ({error}); mend it") from None
    if not isinstance(value, dict):
        raise ApiError(400, "the body must be a JSON object")
    return value


def _check_structure(data: bytes) -> None:
    """Counts brackets and colons outside strings. It comes first because the parser holds the GIL
    until it has built every object."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    marks = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    opens = (marks == ord("[")) | (marks == ord("{"))
    closes = (marks == ord("]")) | (marks == ord("}"))
    if len(marks) - np.count_nonzero(closes) > MAX_STRUCTURE:
        message = f"the body has over {MAX_STRUCTURE} objects, lists and keys; send less"
        raise ApiError(400, message)
    if np.cumsum(opens.astype(np.int8) - closes, dtype=np.int32).max(initial=0) > MAX_NESTING:
        raise ApiError(400, f"the body is nested over {MAX_NESTING} deep; flatten it")


async def _read(request: Request) -> bytes:
    too_large = f"the body is over {MAX_BODY_BYTES >> 20} MiB; send less"
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise ApiError(413, too_large)
    data = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for piece in request.stream():
                data += piece
                if len(data) > MAX_BODY_BYTES:
                    raise ApiError(413, too_large)
    except TimeoutError:
        raise ApiError(408, f"the body took over {_BODY_SECONDS} s to arrive; try again") from None
    except ClientDisconnect:
        raise ApiError(400, "the connection closed before the body ended; send it again") from None
    # Any web page may post other types to a server on this machine, without the browser asking.
    media_type = request.headers.get("content-type", "").partition(";")[0]
    # Ollama's examples name no type. A browser always names the origin of a POST.
    is_exempt = request.scope["path"].startswith("/api/") and "origin" not in request.headers
    if media_type.strip().lower() != "application/json" and not is_exempt:
        raise ApiError(400, "the body must be JSON; send Content-Type: application/json")
    return bytes(data).removeprefix(b"\xef\xbb\xbf")
