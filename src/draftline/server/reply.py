"""The objects that are sent in answer to one request."""

import secrets
import time
from collections.abc import Sequence

from draftline.engine.results import Chunk
from draftline.server import figures
from draftline.server.choices import Choice, Json
from draftline.server.schema import Chat, Completion


class Reply:
    """Wraps choices as the objects that are sent. Without a stream, it keeps them till the end."""

    def __init__(self, body: Chat | Completion, model: str, choices: Sequence[Choice]) -> None:
        self._body, self._choices = body, choices
        self._kept: list[list[Json]] = [[] for _ in choices]
        kind = "chat.completion" + ".chunk" * body.stream
        prefix, kind = ("chatcmpl", kind) if isinstance(body, Chat) else ("cmpl", "text_completion")
        self._head: Json = {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind}
        self._head |= {"created": int(time.time()), "model": model}
        if body.stream and body.stream_options.include_usage:
            self._head["usage"] = None

    def opening(self) -> list[Json]:
        openings = (it.opening() for it in self._choices)
        return [event for index, it in enumerate(openings) if it for event in self._send(index, it)]

    def advance(self, index: int, chunk: Chunk, *, last: bool) -> list[Json]:
        choice, options = self._choices[index], self._body.stream_options
        piece = choice.advance(chunk)
        if self._body.stream and options.include_sources:
            empty: Json = {"delta": {}} if isinstance(self._body, Chat) else {"text": ""}
            piece = empty | piece | {"pieces": chunk.pieces, "sources": chunk.sources}
        events = self._send(index, piece) if piece else []
        if chunk.finish_reason:
            events += self._send(index, choice.closing())
        if not last:
            return events
        requests = [it.request for it in self._choices]
        usage = {"usage": figures.usage(requests, self._body.n)}
        speculation = {"speculation": figures.speculation(requests)}
        if not self._body.stream:
            whole = (it.whole(kept) for it, kept in zip(self._choices, self._kept, strict=True))
            choices = [{"index": index} | it for index, it in enumerate(whole)]
            return [self._head | {"choices": choices} | usage | speculation]
        events[-1] |= speculation
        return [*events, *[self._head | {"choices": []} | usage] * options.include_usage]

    def _send(self, index: int, piece: Json) -> list[Json]:
        if not self._body.stream:
            self._kept[index].append(piece)
            return []
        blank = {"index": index, "logprobs": None, "finish_reason": None}
        return [self._head | {"choices": [blank | piece]}]
