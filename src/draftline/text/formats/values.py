"""Reads a value in JSON, in Python's notation or in Gemma's, and passes it on as JSON."""

import json
import re
from dataclasses import dataclass

from draftline.text.formats.reader import MalformedError, Reader, Reading, Sink

_MAX_DEPTH = 60  # a client must be able to send the call back
_WORD, _BARE_KEY = re.compile(r"[\w.+-]*"), re.compile(r"""[^"'<{}\[\](),:=]*""")
_CLOSERS = {"[": "]", "(": ")"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPE = re.compile(
    r"""\\(?:u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|u[0-9a-fA-F]{4}|["\\/bfnrt])|\\x([0-9a-fA-F]{2})"""
)
_SURROGATE = re.compile("[\ud800-\udfff]")


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def as_text(value: object) -> str:
    return value if isinstance(value, str) else to_json(value)


def in_string(text: str) -> str:
    """As it stands between JSON's quotes."""
    return to_json(text)[1:-1]


def scalar(word: str) -> str | None:
    """Returns the JSON of a number, a boolean or null, if `word` is one."""
    word = _PYTHON_WORDS.get(word, word)
    try:
        json.dumps(json.loads(word), allow_nan=False)
    except ValueError:
        return None
    return word


@dataclass(frozen=True)
class ValueReader:
    """Whatever it gives its sink is valid JSON so far, with no escape cut in two."""

    reader: Reader
    sink: Sink
    raw_quote: str = ""
    """A quote within which nothing is escaped."""

    def value(self, depth: int = 0) -> Reading[None]:
        reader = self.reader
        if depth > _MAX_DEPTH:
            raise MalformedError
        if (yield from reader.accept("{")):
            yield from self.members("}", ":", depth)
            self.sink("}")
        elif (first := (yield from reader.peek())) in _CLOSERS:
            yield from self._items(_CLOSERS[reader.take(len(first))], depth)
        elif not (yield from self.string()):
            if (word := scalar((yield from reader.run(_WORD)))) is None:
                raise MalformedError
            self.sink(word)

    def members(self, closer: str, assign: str, depth: int = 0) -> Reading[None]:
        """Reads up to and including the closer, and passes on all but the closing brace."""
        reader, gap = self.reader, ""
        self.sink("{")
        while not (yield from reader.accept(closer)):
            self.sink(f"{gap}{to_json((yield from self.key()))}: ")
            yield from reader.expect(assign)
            yield from self.value(depth + 1)
            gap = ", "
            if not (yield from reader.accept(",")):
                return (yield from reader.expect(closer))

    def key(self) -> Reading[str]:
        pieces: list[str] = []
        if (yield from ValueReader(self.reader, pieces.append, self.raw_quote).string()):
            return str(json.loads("".join(pieces)))
        if not (key := (yield from self.reader.run(_BARE_KEY)).strip()):
            raise MalformedError
        return key

    def _items(self, closer: str, depth: int) -> Reading[None]:
        reader, gap = self.reader, ""
        self.sink("[")
        while not (yield from reader.accept(closer)):
            self.sink(gap)
            yield from self.value(depth + 1)
            gap = ", "
            if not (yield from reader.accept(",")):
                yield from reader.expect(closer)
                break
        self.sink("]")

    def string(self) -> Reading[bool]:
        """Returns whether there was one."""
        reader = self.reader
        for quote in filter(None, (self.raw_quote, '"', "'")):
            if (yield from reader.accept(quote)):
                ends = (quote,) if quote == self.raw_quote else (quote, "\\")
                self.sink('"')
                while (yield from reader.until(ends, self._text)) != quote:
                    self._text((yield from self._escaped()))
                self.sink('"')
                return True
        return False

    def _text(self, text: str) -> None:
        self.sink(in_string(text))

    def _escaped(self) -> Reading[str]:
        """Returns what follows a backslash. An unknown escape stands for itself, as in Python."""
        reader = self.reader
        size = {"u": 5, "x": 3}.get((yield from reader.peek()), 1)
        if re.match(r"u[dD][89abAB]", (yield from reader.peek(size))):  # the first of a pair
            yield from reader.peek(11)
        if not (found := _ESCAPE.match("\\" + reader.text[:11])):
            return reader.take(1) if reader.text[:1] == "'" else "\\"
        reader.take(found.end() - 1)
        try:
            text = chr(int(found[1], 16)) if found[1] else json.loads(f'"{found[0]}"')
        except ValueError:
            raise MalformedError from None
        return _SURROGATE.sub("\ufffd", text)
