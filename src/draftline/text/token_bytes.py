"""The bytes that each token stands for, and the tokens for any bytes, whole characters or not."""

import re
from collections.abc import Collection, Iterable
from itertools import count

from draftline.text.tokenizer import Tokenizer

# Byte-level tokenizers write printable bytes as themselves, and number the others from 256.
_PRINTABLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
_FROM_BYTE_LEVEL = dict(zip(count(256), sorted(set(range(256)) - _PRINTABLE)))
_ONE_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_TORN = re.compile("([\udc80-\udcff]+)")  # what surrogateescape makes of bytes that are not UTF-8


class TokenBytes:
    def __init__(self, tokenizer: Tokenizer, special: Collection[str]) -> None:
        """Of the special tokens, only those in `special` are spelled. The rest are no bytes."""
        self._tokenizer = tokenizer
        byte_level = tokenizer.is_byte_level
        self.spellings = {
            token: _spell(name, byte_level) for token, name in tokenizer.ordinary_tokens().items()
        }
        hidden = {token for name, token in tokenizer.special_ids().items() if name not in special}
        for token in tokenizer.added_ids() - hidden:
            self.spellings[token] = (tokenizer.token(token) or "").encode()
        # Where a byte has a token as a character too, that is the usual one, and comes later.
        self.tokens = {data: token for token, data in sorted(self.spellings.items()) if data}
        self._longest = max(map(len, self.tokens), default=0)

    def of(self, tokens: Iterable[int]) -> bytes:
        return b"".join([self.spellings.get(token, b"") for token in tokens])

    def split(self, data: bytes, after: bytes = b"") -> list[int]:
        """Tokens for `data` where it follows `after`, and a token has ended between the two."""
        tokens, before = [], after.decode(errors="ignore")
        for index, run in enumerate(_TORN.split(data.decode(errors="surrogateescape"))):
            usual = self._as_usual(run, before) if run and index % 2 == 0 else None
            tokens += usual or self._greedily(run.encode(errors="surrogateescape"))
            before = ""
        return tokens

    def first(self, data: bytes) -> int | None:
        """The first such token. One that holds part of a character can hold whole ones too."""
        try:
            data.decode()
        except UnicodeDecodeError:
            return next(iter(self._greedily(data)), None)
        return next(iter(self.split(data)), None)

    def _as_usual(self, text: str, before: str) -> list[int] | None:
        """The tokenizer's own tokens, unless it merges across the join or alters the text. A line
        break in front takes up the space that SentencePiece adds."""
        data = text.encode()
        for lead in dict.fromkeys([before, "", "\n"]):
            tokens, left = self._tokenizer.encode(lead + text), len(data)
            start = len(tokens)
            while start and left > 0:
                start -= 1
                left -= len(self.spellings.get(tokens[start], b""))
            if self.of(tokens[start:]) == data:
                return tokens[start:]
        return None

    def _greedily(self, data: bytes) -> list[int]:
        """The longest token at each point. A byte that begins none is skipped."""
        tokens, at = [], 0
        while at < len(data):
            ends = range(min(at + self._longest, len(data)), at, -1)
            end = next((end for end in ends if data[at:end] in self.tokens), None)
            if end:
                tokens.append(self.tokens[data[at:end]])
            at = end or at + 1
        return tokens


def _spell(name: str, byte_level: bool) -> bytes:
    if byte_level:
        return name.translate(_FROM_BYTE_LEVEL).encode("latin-1", errors="ignore")
    if byte := _ONE_BYTE.fullmatch(name):
        return bytes.fromhex(byte[1])
    return name.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()
