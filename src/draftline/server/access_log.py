"""Logs the arrival of each POST, and then its status and counts. Its text is never logged."""

import json
import logging
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from draftline.server.events import Finished

_log = logging.getLogger("draftline.access")


@dataclass
class Record:
    start: float = field(default_factory=time.perf_counter)
    status: int = 499
    """As nginx has it, for a client that left before any reply."""
    id: str = field(default_factory=lambda: f"req_{secrets.token_hex(8)}")
    outcome: str = ""
    reason: str = ""
    """Why it was refused."""
    answers: Sequence[Finished] = ()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.start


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
        _log.info("%s", _line(scope["path"], {"event": "arrived", "id": record.id}))

        async def send_and_record(message: Message) -> None:
            record.status = message.get("status", record.status)
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", record.id.encode())]
            elif 400 <= record.status < 500:
                record.reason = _reason(message.get("body", b"")) or record.reason
            await send(message)

        try:
            await self._app(scope, receive, send_and_record)
        finally:
            _log.info("%s", _line(scope["path"], _outcome(record)))


def _reason(body: bytes) -> str:
    """What follows a bracket in a refusal may quote a schema, which is part of a prompt."""
    with suppress(ValueError, LookupError, TypeError):
        error = json.loads(body)["error"]
        return str(error if isinstance(error, str) else error["message"]).partition(" (")[0]
    return ""


def _outcome(record: Record) -> dict[str, object]:
    fields: dict[str, object] = {"status": record.status, "seconds": f"{record.seconds:.3f}"}
    if record.outcome:
        fields["outcome"] = record.outcome
    if answers := record.answers:
        fields["first_token_seconds"] = (
            f"{min(answer.first_token_seconds for answer in answers):.3f}"
        )
        for name in ("prompt_tokens", "cached_tokens", "generated_tokens", "accepted_tokens"):
            fields[name] = sum(getattr(answer.stats, name) for answer in answers)
    fields["id"] = record.id
    if record.reason:
        fields["reason"] = json.dumps(record.reason[:300])
    return fields


def _line(path: str, fields: dict[str, object]) -> str:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    pairs = (f"{name}={value}" for name, value in fields.items())
    return " ".join([now, "POST", quote(path[:100]), *pairs])
