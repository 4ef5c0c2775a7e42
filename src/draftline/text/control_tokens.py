"""Keeps users' text from being tokenised as a chat's control tokens, such as `<|im_start|>`."""

import re
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from typing import Any

from tokenizers import AddedToken

from draftline.text.tokenizer import ESCAPE


def control_tokens(
    added: Iterable[AddedToken], is_markup: Callable[[str], bool]
) -> list[AddedToken]:
    """Returns the special tokens, and the other added tags for which `is_markup` is true."""
    return [
        token
        for token in added
        if token.special or (token.content[:1] in "<[" and is_markup(token.content))
        if len(token.content) > 1
    ]


class Escaper:
    def __init__(self, tokens: Iterable[AddedToken]) -> None:
        self._escaped = {token.content: _escaped(token) for token in tokens}
        self._pattern = re.compile(_trie(self._escaped) if self._escaped else "(?!)")

    def escape(self, value: Any) -> Any:
        """Returns a copy of a JSON-like value in which no string spells one of the tokens."""
        if isinstance(value, str):
            count = 1
            while count:  # a match may have hidden another that overlaps it
                value, count = self._pattern.subn(lambda found: self._escaped[found[0]], value)
            return value
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [*map(self.escape, value)] if isinstance(value, list | tuple) else value


def _escaped(token: AddedToken) -> str:
    # A normalized token is matched after ESCAPE is removed, so it needs a separator that stays.
    separator = "\N{ZERO WIDTH SPACE}" if token.normalized else ESCAPE
    return f"{token.content[0]}{separator}{token.content[1:]}"


def _trie(words: Iterable[str]) -> str:
    """Returns a regex for the longest of `words`. A flat alternation would try every word at every
    character, and some tokenizers have thousands."""
    branches = [
        re.escape(first) + _trie(word[1:] for word in group) if first else ""
        for first, group in groupby(sorted(words, reverse=True), lambda word: word[:1])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
