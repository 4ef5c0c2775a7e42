"""What every wire protocol's adapter provides. It needs no HTTP library, so `batch` uses it too."""

import json
from collections.abc import Iterable
from itertools import accumulate
from typing import Any, Protocol

from draftline.server.errors import ApiError
from draftline.server.events import AnswerEvent, ServiceRequest
from draftline.text.formats.values import as_text

MAX_ANSWERS = 128
"""In one request: `n` times its prompts."""
MAX_STRUCTURE = 300_000
"""Objects, lists and keys together. Parsed, each takes up to 100 times the bytes that spell it."""
MAX_SCHEMA_BYTES = 256 << 10
"""For a request's tools and response format together."""

Json = dict[str, Any]


class Adapter(Protocol):
    """One request and its reply, in one wire protocol."""

    stream: bool
    answers: int
    end_of_stream: str
    """It is sent as it is."""

    def opening(self) -> list[Json]:
        """The objects that begin a stream, before any prefill."""

    def keep_alive(self) -> str:
        """What a stream sends after a silence."""

    def request(self) -> ServiceRequest:
        """It runs in a worker thread, and may raise ApiError."""

    def write(self, event: AnswerEvent) -> list[Json]:
        """The objects to stream. With no stream, none until the whole reply, at the last event."""

    def error(self, error: ApiError) -> Json:
        """The body of a reply that is refused."""

    def failure(self, error: ApiError) -> Json:
        """The object that ends a stream that has begun."""


def server_sent(item: Json) -> str:
    """An object that has a type is an event of that name."""
    name = f"event: {item['type']}\n" if "type" in item else ""
    return f"{name}data: {json.dumps(item)}\n\n"


def unshown(kind: str) -> str:
    """What the model reads in place of an image, or any other part of a history but text."""
    return f"[{kind:.100}: not shown, since only text can be]"


def text_in(value: object) -> str:
    """Returns the text in a part or an item of an unknown kind, or in a list of them."""
    if isinstance(value, list):
        return "\n".join(map(text_in, value))
    if not isinstance(value, dict) or not isinstance(kind := value.get("type"), str):
        return "" if value is None else as_text(value)
    keys = ("text", "content", "output", *["data"] * (kind == "text"))
    return next((text_in(value[key]) for key in keys if value.get(key)), unshown(kind))


def refuse_media(kinds: Iterable[str], param: str) -> None:
    """For the user's latest message. An answer to it that left out its image would mislead."""
    for kind in kinds:
        message = f"the latest message has a part of type {kind:.100}, and only text is supported"
        raise ApiError(400, f"{message}; leave it out", param, "unsupported_parameter")


def check_schemas(schemas: object) -> None:
    sizes = accumulate(map(len, json.JSONEncoder().iterencode(schemas)))
    if any(size > MAX_SCHEMA_BYTES for size in sizes):
        raise ApiError(400, f"the schemas take over {MAX_SCHEMA_BYTES} bytes; shorten them")


def check_arguments(texts: Iterable[object]) -> None:
    """JSON inside a string has not been through the body's limits."""
    text = "".join(given for given in texts if isinstance(given, str))
    if sum(map(text.count, "[{:")) > MAX_STRUCTURE:
        message = (
            f"the calls' arguments have over {MAX_STRUCTURE} objects, lists and keys; send less"
        )
        raise ApiError(400, message, "messages")


def check_answers(adapter: Adapter, limit: int = MAX_ANSWERS) -> None:
    if adapter.answers > limit:
        message = f"n times the prompts is {adapter.answers}; ask for {limit} at most"
        raise ApiError(400, message, "n")
