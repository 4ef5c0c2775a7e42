"""What every wire protocol's adapter provides. It needs no HTTP library, so `batch` uses it too."""

from typing import Any, Protocol

from draftline.server.errors import ApiError
from draftline.server.events import Delta, Finished, Opened, ServiceRequest

MAX_ANSWERS = 128
"""In one request: `n` times its prompts."""
MAX_STRUCTURE = 300_000
"""Objects, lists and keys together. Parsed, each takes up to 100 times the bytes that spell it."""

Json = dict[str, Any]


class Adapter(Protocol):
    """One request and its reply, in one wire protocol."""

    stream: bool
    answers: int
    end_of_stream: str

    def request(self) -> ServiceRequest:
        """It runs in a worker thread, and may raise ApiError."""

    def write(self, event: Opened | Delta | Finished) -> list[Json]:
        """The objects to stream. With no stream, none until the whole reply, at the last event."""

    def error(self, error: ApiError) -> Json: ...


def check_answers(adapter: Adapter, limit: int = MAX_ANSWERS) -> None:
    if adapter.answers > limit:
        message = f"n times the prompts is {adapter.answers}; ask for {limit} at most"
        raise ApiError(400, message, "n")
