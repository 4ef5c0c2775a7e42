"""Reads a value in JSON, in Python's notation or in Gemma's, and passes it on as JSON."""

import ast
import json
import re
from dataclasses import dataclass, replace

from draftline.text.formats.reader import MalformedError, Reader, Reading, Sink

_MAX_DEPTH = 60  # a client must be able to send the call back
_WORD = re.compile(r"[\w.+-]*")
BARE_KEYS = {":": r'[^"<{},:]', "=": r"[^\s=(),]"}
"""The characters of a key that has no quotes, by the sign that follows it."""
_CLOSERS = {"[": "]", "(": ")"}
_JSON_WORDS = ("true", "false", "null")
_JSON_ESCAPE = re.compile(r'u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|u[0-9a-fA-F]{4}|["\\/bfnrt]')
_PYTHON_ESCAPE = re.compile(r"x[0-9a-fA-F]{2}|U[0-9a-fA-F]{8}|[0-3]?[0-7]{1,2}|['av\n]")
_ESCAPE_LENGTHS = {"u": 5, "x": 3, "U": 9, **dict.fromkeys("01234567", 3)}
_SURROGATE = re.compile("[\ud800-\udfff]")


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def as_text(value: object) -> str:
    return value if isinstance(value, str) else to_json(value)


def without_surrogates(text: str) -> str:
    """Replaces each half of a surrogate pair, which UTF-8 cannot spell."""
    return _SURROGATE.sub("\ufffd", text)


def in_string(text: str) -> str:
    """As it stands between JSON's quotes."""
    return to_json(text)[1:-1]


def scalar(word: str) -> str | None:
    """Returns the JSON of a number, a boolean or null, if `word` is one."""
    if word in _JSON_WORDS:
        return word
    if not _WORD.fullmatch(word):
        return None
    try:
        return json.dumps(ast.literal_eval(word), allow_nan=False)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


@dataclass(frozen=True)
class ValueReader:
    """Whatever it gives its sink is valid JSON so far, with no escape cut in two."""

    reader: Reader
    sink: Sink
    raw_quote: str = ""
    """A quote within which nothing is escaped."""
    is_python: bool = False
    """Whether strings are as in Python. Those in single quotes always are."""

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
            self.sink(f"{gap}{to_json((yield from self.key(assign)))}: ")
            yield from reader.expect(assign)
            yield from self.value(depth + 1)
            gap = ", "
            if not (yield from reader.accept(",")):
                return (yield from reader.expect(closer))

    def key(self, assign: str = ":") -> Reading[str]:
        pieces: list[str] = []
        if (yield from replace(self, sink=pieces.append).string()):
            return str(json.loads("".join(pieces)))
        if not (key := (yield from self.reader.run(re.compile(BARE_KEYS[assign] + "*"))).strip()):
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
        python = ('"""', "'''", 'r"', "r'") if self.is_python else ()
        for opening in filter(None, (self.raw_quote, *python, '"', "'")):
            if (yield from reader.accept(opening)):
                quote = opening.removeprefix("r")
                ends = (quote,) if opening == self.raw_quote else (quote, "\\")
                self.sink('"')
                while (yield from reader.until(ends, self._text)) != quote:
                    if opening != quote:  # in a raw string a backslash keeps the next character
                        self._text("\\" + reader.take(len((yield from reader.peek()))))
                    else:
                        self._text((yield from self._escaped(self.is_python or quote == "'")))
                self.sink('"')
                return True
        return False

    def _text(self, text: str) -> None:
        self.sink(in_string(text))

    def _escaped(self, is_python: bool) -> Reading[str]:
        """Returns what an escape stands for. In JSON an unknown one shows that the model was not
        escaping, so that its other backslashes cannot be trusted either."""
        reader = self.reader
        size = _ESCAPE_LENGTHS.get((yield from reader.peek()), 1)
        if re.match(r"u[dD][89abAB]", (yield from reader.peek(size))):  # the first of a pair
            yield from reader.peek(11)
        try:
            if found := _JSON_ESCAPE.match(reader.text):
                text = json.loads(f'"\\{reader.take(found.end())}"')
            elif not is_python:
                raise MalformedError
            elif found := _PYTHON_ESCAPE.match(reader.text):
                text = ast.literal_eval(f'"\\{reader.take(found.end())}"')
            else:
                text = "\\"
        except (ValueError, SyntaxError):
            raise MalformedError from None
        return without_surrogates(text)
