"""Turns a request's tokens into text, and a chat's also into reasoning, content and tool calls.
Stop strings cut the content alone."""

import secrets
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from draftline.engine.results import Part, PartKind, ToolCall
from draftline.text.conversation import Function
from draftline.text.detokenizer import Detokenizer
from draftline.text.formats.reader import Span
from draftline.text.formats.registry import ChatFormat
from draftline.text.output_parser import OutputParser, State
from draftline.text.stops import StopStrings


@dataclass(frozen=True)
class ChatParsing:
    format: ChatFormat
    state: State
    functions: Mapping[str, Function]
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
        self._parser = chat and OutputParser(chat.format, chat.state, chat.functions)
        self.is_complete = False
        """Whether a stop string, or the one call that is allowed, has ended the answer."""
        self._parts: list[Part] = []
        self._reasoning: list[str] = []
        self._has_answered, self._call_id = False, ""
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
        if is_eos and self._chat and self._reasoning and not self._has_answered:
            self._answer_from_reasoning(self._chat)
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
        self._has_answered |= span.kind in ("content", "call")
        if span.kind == "content":
            text = self.stops.push(span.text) if may_stop else span.text
            self.is_complete = bool(self.stops.found)
            return self._without_markers(self._add("content", text))
        assert self._chat
        released = self._flush()
        if span.kind == "reasoning":
            self._reasoning.append(self._add("reasoning_content", span.text))
        elif span.kind == "arguments":
            self._add("arguments", span.piece)
        elif span.kind == "abandoned":
            self._parts.append(Part("abandoned"))
        elif span.call and span.kind in ("call_start", "call"):
            if span.kind == "call_start":
                self._call_id = f"call_{secrets.token_hex(12)}"
            call = ToolCall(id=self._call_id, name=span.call.name, arguments=span.call.arguments)
            self._parts.append(Part(span.kind, call=call))
            self.is_complete = span.kind == "call" and self._chat.has_one_call
        is_hidden = self._chat.text_is_content and span.kind != "call"
        return released + ("" if is_hidden else self._without_markers(span.text))

    def _flush(self) -> str:
        return self._add("content", self.stops.flush())

    def _add(self, kind: PartKind, text: str) -> str:
        if text and kind == "arguments" and self._parts and self._parts[-1].kind == kind:
            self._parts.append(Part(kind, self._parts.pop().text + text))
        elif text:
            self._parts.append(Part(kind, text))
        return text

    def _without_markers(self, text: str) -> str:
        for marker in self._chat.markers.values() if self._chat else ():
            text = text.replace(marker, "")
        return text

    def _answer_from_reasoning(self, chat: ChatParsing) -> None:
        """For an answer that has nothing else. Calls at the very end of its reasoning were meant,
        and any before other text were only quoted. With neither, and no end to the reasoning, the
        model has given its answer there."""
        parser = OutputParser(chat.format, "content", chat.functions)
        spans = parser.push("".join(self._reasoning).rstrip(), last=True)
        last_text = max((at for at, span in enumerate(spans) if span.kind == "content"), default=-1)
        text, calls = spans[: last_text + 1], spans[last_text + 1 :]
        if self.is_reasoning and all(span.kind != "call" for span in text):
            self._parts.append(Part("unclosed"))
            calls = [*(span for span in text if span.text), *calls]
            self._content_tokens += self._reasoning_tokens
            self._reasoning_tokens = []
        for span in calls:
            self._release(span)
        self._flush()
