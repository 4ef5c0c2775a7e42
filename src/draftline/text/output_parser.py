"""Splits an answer, as it arrives, into reasoning, content, tool calls and the markup around them.

It is given each token's text, and the text of the special tokens that its format uses.
"""

from collections.abc import Iterator, Mapping
from typing import Literal

from draftline.text.conversation import Function
from draftline.text.formats.reader import MalformedError, Reader, Reading, Span, begun
from draftline.text.formats.registry import ChatFormat

State = Literal["opening", "reasoning", "content", "call"]
"""In "opening", the text may still begin with reasoning."""

_SIGNALS = ("call_start", "call", "abandoned")
_PIECE = 256  # characters. Text is cut from the front of what is held, so little may be held


class OutputParser:
    """White space beside a marker belongs to the marker. Other text passes through unchanged."""

    def __init__(self, format: ChatFormat, state: State, functions: Mapping[str, Function]) -> None:
        """With no `functions` nothing is a call. With some, a call to any other is one too."""
        self.state, self._functions = state, functions
        self._calls, self._reasoning = format.calls, format.reasoning
        self._markers: dict[str, State] = dict.fromkeys(format.calls.ignored, "content")
        self._markers |= dict.fromkeys(format.calls.openers if functions else (), "call")
        if format.reasoning.before_content:  # with channels, reasoning may come at any point
            self._markers[format.reasoning.opener] = "reasoning"
        self._held, self._after_marker, self._at_start = "", state == "reasoning", True
        self._block: tuple[Reader, Reading[None]] | None = None
        markers = *self._markers, format.reasoning.closer, *format.reasoning.wrapper
        self._marker_starts = frozenset(marker[:1] for marker in markers)
        self._wrapper_end = ""  # set once the content has opened its wrapper

    def push(self, text: str, *, last: bool) -> list[Span]:
        if self._is_plain(text):
            return [Span("reasoning" if self.state == "reasoning" else "content", text)]
        spans: list[Span] = []
        for start in range(0, len(text) or 1, _PIECE):
            self._held += text[start : start + _PIECE]
            before, is_last = None, last and start + _PIECE >= len(text)
            while before != (self.state, len(self._held)):
                before = self.state, len(self._held)
                spans += self._advance(is_last)
        return [span for span in spans if span.text or span.piece or span.kind in _SIGNALS]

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
        if self._block:
            yield from self._take_block(*self._block, last)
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
        elif self._at_start and self._calls.bare and self._functions and start.startswith("{"):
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
        unsure = begun(held, awaited) if not last else len(held)
        if not found or unsure < min(found)[0]:
            safe = held[:unsure] if last or not awaited else held[:unsure].rstrip()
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
        reader = Reader(self._functions, self._take(body))
        self.state, self._at_start = "call", False
        self._block = reader, self._calls.read_block(reader)

    def _take_block(self, reader: Reader, reading: Reading[None], last: bool) -> list[Span]:
        """What is no call stays as content."""
        reader.text, reader.is_last = reader.text + self._take(len(self._held)), last
        try:
            next(reading)
        except StopIteration:
            self.state, self._after_marker = "content", True
        except MalformedError:
            self.state = "content"
            reader.abandon()
        if self.state != "call":
            self._block, self._held = None, reader.text
        spans, reader.spans = reader.spans, []
        return spans
