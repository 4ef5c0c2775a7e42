"""Turns a request's tokens into text, and a chat's also into reasoning, content and tool calls.
Stop strings cut the content alone."""

import secrets
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from draftline.engine.results import Part, PartKind, ToolCall
from draftline.text.detokenizer import Detokenizer
from draftline.text.formats.registry import ChatFormat
from draftline.text.formats.rules import Schema
from draftline.text.output_parser import OutputParser, Span, State
from draftline.text.stops import StopStrings


@dataclass(frozen=True)
class ChatParsing:
    format: ChatFormat
    state: State
    schemas: Mapping[str, Schema]
    markers: Mapping[int, str]
    """The special tokens that the format uses."""
    has_one_call: bool = False
    text_is_content: bool = False
    """An answer that is held to a schema has nothing else in its text."""


class OutputProcessor:
    def __init__(
        self, detokenizer: Detokenizer, stops: Sequence[str], chat: ChatParsing | None = None
    ) -> None:
        self._detokenizer, self.stops, self._chat = detokenizer, StopStrings(stops), chat
        self._parser = chat and OutputParser(chat.format, chat.state, chat.schemas)
        self.is_complete = False
        """Whether a stop string, or the one call that is allowed, has ended the answer."""
        self._parts: list[Part] = []
        self._reasoning: list[str] = []
        # A token is of the kind that its last character is. Each has its place and its end.
        self._unsorted: deque[tuple[int, int]] = deque()
        self._tokens = self._pushed = self._parsed = 0
        self._content_tokens, self._reasoning_tokens = list[int](), list[int]()

    @property
    def reasoning_tokens(self) -> int:
        return len(self._reasoning_tokens)

    @property
    def is_reasoning(self) -> bool:
        return self._parser is not None and self._parser.state == "reasoning"

    def take(self) -> tuple[list[Part], list[int]]:
        """The new parts, and the places in the answer of the tokens now known to be content."""
        taken = self._parts, self._content_tokens
        self._parts, self._content_tokens = [], []
        return taken

    def push(self, token: int, *, is_eos: bool, last: bool, may_stop: bool = True) -> str:
        """Returns the text that is released."""
        if is_eos:
            text = ""
        elif self._chat and token in self._chat.markers:
            text = self._detokenizer.flush() + self._chat.markers[token]
        else:
            text = self._detokenizer.push(token)
        text += self._detokenizer.rest() if last else ""
        self._pushed += len(text)
        if not is_eos:
            self._unsorted.append((self._tokens, self._pushed + (not text)))
        self._tokens += 1

        spans = self._parser.push(text, last=last) if self._parser else [Span("content", text)]
        released = ""
        for span in spans:
            self._sort_tokens(span)
            released += self._release(span, may_stop)
        if is_eos and self._chat and self.is_reasoning:
            self._make_reasoning_content(self._chat)
        if last or not self._parser:
            self._content_tokens += (place for place, _ in self._unsorted)
            self._unsorted.clear()
        return released + self._flush() if last else released

    def _sort_tokens(self, span: Span) -> None:
        self._parsed += len(span.text)
        places = {"content": self._content_tokens, "reasoning": self._reasoning_tokens}
        while self._unsorted and self._unsorted[0][1] <= self._parsed:
            places.get(span.kind, []).append(self._unsorted.popleft()[0])

    def _release(self, span: Span, may_stop: bool = True) -> str:
        if self.is_complete:
            return ""
        if span.kind == "content":
            text = self.stops.push(span.text) if may_stop else span.text
            self.is_complete = bool(self.stops.found)
            return self._without_markers(self._add("content", text))
        assert self._chat
        released = self._flush()
        if span.kind == "reasoning":
            self._reasoning.append(self._add("reasoning_content", span.text))
        for name, arguments in span.calls[:1] if self._chat.has_one_call else span.calls:
            call = ToolCall(id=f"call_{secrets.token_hex(12)}", name=name, arguments=arguments)
            self._parts.append(Part("call", call=call))
            self.is_complete = self._chat.has_one_call
        is_hidden = self._chat.text_is_content and span.kind != "call"
        return released + ("" if is_hidden else self._without_markers(span.text))

    def _flush(self) -> str:
        return self._add("content", self.stops.flush())

    def _add(self, kind: PartKind, text: str) -> str:
        if text:
            self._parts.append(Part(kind, text))
        return text

    def _without_markers(self, text: str) -> str:
        for marker in self._chat.markers.values() if self._chat else ():
            text = text.replace(marker, "")
        return text

    def _make_reasoning_content(self, chat: ChatParsing) -> None:
        """A model that ends in the midst of its reasoning has given its answer there."""
        self._parts.append(Part("unclosed"))
        parser = OutputParser(chat.format, "content", chat.schemas)
        for span in parser.push("".join(self._reasoning).rstrip(), last=True):
            self._release(span)
        self._flush()
        self._content_tokens += self._reasoning_tokens
        self._reasoning_tokens = []
