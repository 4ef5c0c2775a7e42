"""Splits an answer's text, as it arrives, into reasoning, content and tool calls."""

import json
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

OPEN, CLOSE = "<tool_call>", "</tool_call>"
THINK, END_THINK = "<think>", "</think>"

State = Literal["opening", "reasoning", "content", "call"]


class Part(NamedTuple):
    kind: Literal["reasoning_content", "content", "call"]
    text: str  # of a call, its arguments
    name: str = ""


class OutputParser:
    """White space beside a tag belongs to the tag. Text with no tag passes through unchanged."""

    def __init__(self, state: State, functions: Collection[str]) -> None:
        """`state` is "opening" if the text may begin with reasoning."""
        self._state, self._functions = state, functions
        self._held, self._after_tag = "", state == "reasoning"

    def push(self, text: str, *, last: bool) -> list[Part]:
        self._held += text
        parts: list[Part] = []
        before = None
        while before != (self._state, len(self._held)):
            before = self._state, len(self._held)
            if self._after_tag and self._state != "call":
                self._held = self._held.lstrip()
                self._after_tag = not self._held
            parts += (part for part in self._advance(last) if part.text)
        return parts

    def _advance(self, last: bool) -> Iterator[Part]:
        if self._state == "opening":
            start = self._held.lstrip()
            if start.startswith(THINK):
                self._enter("reasoning", start[len(THINK) :])
            elif last or not THINK.startswith(start):
                self._state = "content"
        elif self._state == "reasoning":
            yield Part("reasoning_content", self._take_until(END_THINK, "content", last))
        elif self._state == "call":
            yield from self._take_call(last)
        elif self._functions:
            yield Part("content", self._take_until(OPEN, "call", last))
        else:
            text, self._held = self._held, ""
            yield Part("content", text)

    def _enter(self, state: State, held: str) -> None:
        self._state, self._held, self._after_tag = state, held, True

    def _take_until(self, tag: str, state: State, last: bool) -> str:
        text, found, rest = self._held.partition(tag)
        if found:
            self._enter(state, rest)
            return text.rstrip()
        begun = next(size for size in range(len(tag), -1, -1) if text.endswith(tag[:size]))
        safe = len(text) if last else len(text[: len(text) - begun].rstrip())
        self._held = text[safe:]
        return text[:safe]

    def _take_call(self, last: bool) -> Iterator[Part]:
        """A closing tag may also stand inside a string. What is no call stays as content."""
        held = self._held
        ends = (
            [at for at in range(len(held)) if held.startswith(CLOSE, at)] if CLOSE in held else []
        )
        for end in [*ends, *[len(held)] * last]:
            if call := self._parse(held[:end]):
                self._enter("content", held[end + len(CLOSE) :])
                yield call
                return
        if last:
            text = held[: ends[0] + len(CLOSE)] if ends else held
            self._state, self._held, self._after_tag = "content", held[len(text) :], False
            yield Part("content", OPEN + text)

    def _parse(self, text: str) -> Part | None:
        try:
            call = json.loads(text)
            arguments = call.get("arguments", {})
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            if call["name"] not in self._functions or not isinstance(arguments, dict):
                return None
            written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            return Part("call", written.encode(errors="backslashreplace").decode(), call["name"])
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return None
