"""Splits an answer, as it arrives, into reasoning, content, tool calls and the markup around them.

It is given each token's text, and the text of the special tokens that its format uses.
"""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from draftline.text.formats.registry import ChatFormat
from draftline.text.formats.rules import Schema
from draftline.text.formats.syntax import Call

State = Literal["opening", "reasoning", "content", "call"]
"""In "opening", the text may still begin with reasoning."""

_MAX_TRIES = 64  # closers in one block's strings; each is another parse of all of it


class Span(NamedTuple):
    """In order, the spans make up all the text that was pushed."""

    kind: Literal["reasoning", "content", "call", "markup"]
    text: str
    calls: Sequence[Call] = ()


class OutputParser:
    """White space beside a marker belongs to the marker. Other text passes through unchanged."""

    def __init__(self, format: ChatFormat, state: State, schemas: Mapping[str, Schema]) -> None:
        """`schemas` has the functions that may be called."""
        self.state, self._schemas = state, schemas
        self._calls, self._reasoning = format.calls, format.reasoning
        self._markers: dict[str, State] = dict.fromkeys(format.calls.ignored, "content")
        self._markers |= dict.fromkeys(format.calls.openers if schemas else (), "call")
        if format.reasoning.before_content:  # with channels, reasoning may come at any point
            self._markers[format.reasoning.opener] = "reasoning"
        self._held, self._after_marker, self._at_start = "", state == "reasoning", True
        self._body = self._searched = self._tries = 0  # places in the held block, and a count
        markers = *self._markers, format.reasoning.closer, *format.reasoning.wrapper
        self._marker_starts = frozenset(marker[:1] for marker in markers)
        self._wrapper_end = ""  # set once the content has opened its wrapper

    def push(self, text: str, *, last: bool) -> list[Span]:
        if self._is_plain(text):
            return [Span("reasoning" if self.state == "reasoning" else "content", text)]
        self._held += text
        spans: list[Span] = []
        before = None
        while before != (self.state, len(self._held)):
            before = self.state, len(self._held)
            spans += (span for span in self._advance(last) if span.text)
        return spans

    def _is_plain(self, text: str) -> bool:
        """Whether `text` is in the midst of a span, and can be no part of any marker."""
        if self._held or self._after_marker or not text[-1:].strip():
            return False
        is_within = self.state == "reasoning" or (self.state == "content" and not self._at_start)
        return is_within and self._marker_starts.isdisjoint(text)

    def _take(self, size: int) -> str:
        text, self._held = self._held[:size], self._held[size:]
        return text

    def _advance(self, last: bool) -> Iterator[Span]:
        start, opener = self._held.lstrip(), self._reasoning.opener
        space = len(self._held) - len(start)
        wrapper = self._reasoning.wrapper if self._at_start and not self._wrapper_end else ()
        if self.state == "call":
            yield from self._take_block(last)
        elif self._after_marker and (start or last):
            self._after_marker = False
            yield Span("markup", self._take(space))
            yield from self._advance(last)
        elif self._after_marker:
            return
        elif self.state == "opening":
            if start.startswith(opener):
                self.state, self._after_marker = "reasoning", True
                yield Span("markup", self._take(space + len(opener)))
            elif last or not opener.startswith(start):
                self.state = "content"
        elif self.state == "reasoning":
            yield from self._take_until("reasoning", {self._reasoning.closer: "content"}, last)
        elif wrapper and start.startswith(wrapper[0]):
            self._wrapper_end, self._after_marker = wrapper[1], True
            yield Span("markup", self._take(space + len(wrapper[0])))
        elif wrapper and wrapper[0].startswith(start) and not last:
            return
        elif self._at_start and self._calls.bare and self._schemas and start.startswith("{"):
            self._open_block(space)
        else:
            self._at_start = self._at_start and not start
            yield from self._take_until("content", self._markers, last)

    def _take_until(
        self, kind: Literal["reasoning", "content"], markers: Mapping[str, State], last: bool
    ) -> Iterator[Span]:
        held = self._held
        found = [(at, -len(marker), marker) for marker in markers if (at := held.find(marker)) >= 0]
        closer = self._wrapper_end
        if closer and not found and held.rstrip().endswith(closer):
            # It closes the wrapper only if nothing follows.
            yield Span(kind, self._take(len(held.rstrip().removesuffix(closer).rstrip())))
            yield Span("markup", self._take(len(self._held) if last else 0))
            return
        awaited = [*markers, closer] if closer else markers
        begun = _begun(held, awaited) if not last else len(held)
        if not found or begun < min(found)[0]:
            safe = held[:begun] if last or not awaited else held[:begun].rstrip()
            yield Span(kind, self._take(len(safe)))
            return
        at, _, marker = min(found)
        yield Span(kind, text := self._take(len(held[:at].rstrip())))
        end = at - len(text) + len(marker)
        if markers[marker] == "call":
            self._open_block(end)
        else:
            self.state, self._after_marker = markers[marker], True
            yield Span("markup", self._take(end))

    def _open_block(self, body: int) -> None:
        self.state, self._at_start = "call", False
        self._body, self._searched, self._tries = body, body, 0

    def _take_block(self, last: bool) -> Iterator[Span]:
        """A closer may also stand inside a string. What is no call stays as content."""
        held, closer = self._held, self._calls.closer
        stop = closer or self._calls.openers[0]
        while self._tries < _MAX_TRIES and (end := held.find(stop, self._searched)) >= 0:
            self._searched, self._tries = end + len(stop), self._tries + 1
            if calls := self._parse(held[self._body : end]):
                self.state, self._after_marker = "content", True
                yield Span("call", self._take(end + len(closer)), calls)
                return
        self._searched = max(self._searched, len(held) - len(stop))
        if last:
            self.state = "content"
            if calls := self._parse(held[self._body :]):
                yield Span("call", self._take(len(held)), calls)
            else:
                end = held.find(stop, self._body)
                yield Span("content", self._take(len(held) if end < 0 else end + len(closer)))

    def _parse(self, body: str) -> list[Call]:
        try:
            calls = self._calls.parse(body, self._schemas)
            json.dumps([call.arguments for call in calls], allow_nan=False)
            known = (
                call.name in self._schemas and isinstance(call.arguments, dict) for call in calls
            )
            return calls if all(known) else []
        except (
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            SyntaxError,
            RecursionError,
            MemoryError,
        ):
            return []


def _begun(text: str, markers: Collection[str]) -> int:
    """Where the end of `text` starts to spell a marker, or else its length."""
    first = max(len(text) - max(map(len, markers), default=0) + 1, 0)
    starts = (
        at
        for at in range(first, len(text))
        if any(len(text) - at < len(marker) and marker.startswith(text[at:]) for marker in markers)
    )
    return next(starts, len(text))
