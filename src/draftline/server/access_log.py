"""One log line for each POST, with its time, status and counts, and none of its text."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from draftline.server.events import Finished

_log = logging.getLogger("draftline.access")


@dataclass
class Record:
    start: float = field(default_factory=time.monotonic)
    status: int = 499
    """As nginx has it, for a client that left before any reply."""
    outcome: str = ""
    answers: Sequence[Finished] = ()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.start


def record_of(scope: Scope) -> Record:
    record: Record = scope.setdefault("draftline.record", Record())
    return record


class AccessLogMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":  # probes and scrapes would drown the rest
            return await self._app(scope, receive, send)
        record = record_of(scope)

        async def send_and_record(message: Message) -> None:
            record.status = message.get("status", record.status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_record)
        finally:
            _log.info("%s", _line(scope["path"], record))


def _line(path: str, record: Record) -> str:
    fields: dict[str, object] = {"status": record.status, "seconds": f"{record.seconds:.3f}"}
    if record.outcome:
        fields["outcome"] = record.outcome
    if answers := record.answers:
        fields["first_token_seconds"] = (
            f"{min(answer.first_token_seconds for answer in answers):.3f}"
        )
        for name in ("prompt_tokens", "cached_tokens", "generated_tokens", "accepted_tokens"):
            fields[name] = sum(getattr(answer.stats, name) for answer in answers)
    now = datetime.now(UTC).isoformat(timespec="seconds")
    pairs = (f"{name}={value}" for name, value in fields.items())
    return " ".join([now, "POST", quote(path[:100]), *pairs])
