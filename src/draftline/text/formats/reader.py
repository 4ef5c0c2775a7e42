"""Reads a block of calls as its text arrives, in one pass.

Each method that reads is a generator, which yields when it needs more text. Text is never read
twice, so the work is linear in a block's length, also when the block is cut off.
"""

import json
import re
from collections.abc import Callable, Collection, Generator, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

from draftline.text.conversation import FUNCTION_NAME, Function

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Sink = Callable[[str], object]

_SPACES, _STRUCTURE = re.compile(r"\s*"), re.compile(r'\\.|["\[\]{}]')
_CLOSERS = {"[": "]", "{": "}"}


class Call(NamedTuple):
    name: str
    arguments: Any


class Span(NamedTuple):
    """In order, the texts of the spans make up all of an answer.

    A call comes as a "call_start" with its name, pieces of its "arguments" as JSON, and a "call"
    with all its text. If it turns out to be no call, "abandoned" takes the place of that.
    """

    kind: Literal["reasoning", "content", "markup", "call_start", "arguments", "call", "abandoned"]
    text: str = ""
    call: Call | None = None
    piece: str = ""


class MalformedError(Exception):
    """The block is no call."""


class Reader:
    def __init__(self, functions: Mapping[str, Function], opening: str) -> None:
        """`opening` is the text that has been read already."""
        self.functions, self.text, self.is_last = functions, "", False
        self.spans: list[Span] = []
        self.name = ""
        """Of the call that is being read."""
        self._read, self._arguments = [opening], list[str]()

    def take(self, size: int) -> str:
        taken, self.text = self.text[:size], self.text[size:]
        self._read.append(taken)
        return taken

    def peek(self, size: int = 1) -> Reading[str]:
        """Returns fewer characters only at the end of the answer."""
        while len(self.text) < size and not self.is_last:
            yield
        return self.text[:size]

    def is_at(self, *words: str) -> Reading[bool]:
        while not self.text.startswith(words):
            if self.is_last or not any(word.startswith(self.text) for word in words):
                return False
            yield
        return True

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Takes as many as there are. The pattern is a class of characters, with a star."""
        pieces = []
        while True:
            found = characters.match(self.text)
            pieces.append(self.take(found.end() if found else 0))
            if self.text or self.is_last:
                return "".join(pieces)
            yield

    def spaces(self) -> Reading[str]:
        return self.run(_SPACES)

    def accept(self, word: str) -> Reading[bool]:
        """Takes any white space, and then the word if it is there."""
        yield from self.spaces()
        if is_there := (yield from self.is_at(word)):
            self.take(len(word))
        return is_there

    def expect(self, literal: str) -> Reading[None]:
        """Takes its words, with any white space before each."""
        for word in literal.split():
            if not (yield from self.accept(word)):
                raise MalformedError

    def until(self, ends: Collection[str], sink: Sink) -> Reading[str]:
        """Gives `sink` the text before the first of `ends`, which it then takes and returns."""
        while True:
            found = [(at, end) for end in ends if (at := self.text.find(end)) >= 0]
            at, end = min(found, default=(begun(self.text, ends), ""))
            if at:
                sink(self.take(at))
            if end:
                return self.take(len(end))
            if self.is_last:
                raise MalformedError
            yield

    def add_arguments(self, piece: str) -> None:
        """Adds JSON, up to the brace that closes the arguments. `end_call` adds that one, so that
        the arguments of a call that is abandoned are never valid."""
        if not self._arguments:
            if not re.fullmatch(FUNCTION_NAME, self.name):
                raise MalformedError
            self.spans.append(Span("call_start", call=Call(self.name, {})))
        self._arguments.append(piece)
        self.spans.append(Span("arguments", piece=piece))

    def end_call(self) -> None:
        if not self._arguments:
            self.add_arguments("{")
        call = Call(self.name, json.loads("".join(self._arguments) + "}"))
        if (function := self.functions.get(self.name)) and not function.accepts(call.arguments):
            raise MalformedError
        self.spans += Span("arguments", piece="}"), Span("call", self._take_read(), call)
        self.name, self._arguments = "", []

    def abandon(self) -> None:
        """What has been read since the last call becomes content."""
        if self._arguments:
            self.spans += (
                Span("arguments", piece=_voiding("".join(self._arguments))),
                Span("abandoned"),
            )
        self.spans.append(Span("content", self._take_read()))

    def _take_read(self) -> str:
        text, self._read = "".join(self._read), []
        return text


def _voiding(arguments: str) -> str:
    """Returns JSON that goes on from these arguments and sets each again, to null. Some clients
    complete what is cut off, and would otherwise run a call with half of a value."""
    closers, is_in_string = list[str](), False
    for token in _STRUCTURE.findall(arguments):
        is_in_string ^= token == '"'
        if not is_in_string and token in ("[", "{", "]", "}"):
            closers.append(_CLOSERS[token]) if token in _CLOSERS else closers.pop()
    ending = '"' if is_in_string else "null" if arguments.endswith(" ") else ""
    ending += "".join(reversed(closers[1:]))
    keys = json.loads(f"{arguments}{ending}}}")
    return ending + "".join(f", {json.dumps(key, ensure_ascii=False)}: null" for key in keys)


def begun(text: str, markers: Collection[str]) -> int:
    """Where the end of `text` starts to spell a marker, or else its length."""
    first = max(len(text) - max(map(len, markers), default=0) + 1, 0)
    starts = (
        at
        for at in range(first, len(text))
        if any(len(text) - at < len(marker) and marker.startswith(text[at:]) for marker in markers)
    )
    return next(starts, len(text))
