"""Turns tokens into text one at a time, without tearing a character."""

from collections.abc import Sequence
from functools import partial

from draftline.text.tokenizer import Tokenizer

_TORN = "\N{REPLACEMENT CHARACTER}"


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
        self._given = list(preceding[-8:])
        while self._given and _TORN in self._decode(self._given):
            del self._given[0]
        self._held: list[int] = []

    def push(self, token: int) -> str:
        self._held.append(token)
        text = self.rest()
        if not text or text.endswith(_TORN):
            return ""
        self._given, self._held = self._held, []
        return text

    def flush(self) -> str:
        """The text of the tokens held back, where a special token cuts them off."""
        text = self.rest()
        self._given, self._held = self._held or self._given, []
        return text

    def rest(self) -> str:
        """The text of the tokens held back, for when no more will come."""
        given, whole = self._decode(self._given), self._decode(self._given + self._held)
        if whole.startswith(given):
            return whole[len(given) :]
        # One bad byte makes a byte-fallback decoder spoil the good ones before it too.
        return self._decode(self._held)
