"""Turns tokens into text one at a time, without tearing a character."""

from collections.abc import Sequence
from functools import partial

from draftline.text.tokenizer import Tokenizer

_TORN = "\N{REPLACEMENT CHARACTER}"
_MAX_HELD = 16  # tokens; each push decodes all that are held


class Detokenizer:
    """Decodes new tokens behind the last ones given out, since a token's text can depend on what
    precedes it: SentencePiece drops the space that starts a text."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        preceding: Sequence[int] = (),
        *,
        skip_special_tokens: bool = True,
    ) -> None:
        self._decode = partial(tokenizer.decode, skip_special_tokens=skip_special_tokens)
        self._needs_context = not tokenizer.is_byte_level
        self._given = list(preceding[-8:])
        while self._given and _TORN in self._decode(self._given):
            del self._given[0]
        self._held: list[int] = []

    def push(self, token: int) -> str:
        self._held.append(token)
        text = self._text_of(self._held)
        if text and not text.endswith(_TORN):
            self._given, self._held = self._held, []
            return text
        if not self._decode([token, token]):  # twice, since a decoder may drop a first space
            self._held.pop()
        elif len(self._held) > _MAX_HELD:  # invalid bytes; only the last 3 can begin a character
            settled = self._text_of(self._held[:-3])
            if text.startswith(settled):
                self._given, self._held = self._held[:-3], self._held[-3:]
                return settled
        return ""

    def flush(self) -> str:
        """The text of the tokens held back, where a special token cuts them off."""
        text = self.rest()
        self._given, self._held = self._held or self._given, []
        return text

    def rest(self) -> str:
        """The text of the tokens held back, for when no more will come."""
        return self._text_of(self._held)

    def _text_of(self, tokens: list[int]) -> str:
        if not self._needs_context:
            return self._decode(tokens)
        given, whole = self._decode(self._given), self._decode(self._given + tokens)
        if whole.startswith(given):
            return whole[len(given) :]
        # One bad byte makes a byte-fallback decoder spoil the good ones before it too.
        return self._decode(tokens)
