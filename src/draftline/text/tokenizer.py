"""A model's tokenizer, as its authors saved it in tokenizer.json."""

import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers
from tokenizers import AddedToken, normalizers

from draftline.errors import UsageError

ESCAPE = str(10**15 + secrets.randbelow(9 * 10**15))
"""Inside the text of an added token, this makes it ordinary text: the normalizer removes it only
after added tokens are matched. It is digits, which survive a template's `tojson`."""

_LONG_TEXT = 20_000
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Tokenizer:
    def __init__(self, inner: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
        """`config` has the keys of a tokenizer_config.json."""
        self._inner, self.config = inner, config
        self.named_tokens: dict[str, str] = {}  # such as {"bos_token": "<s>"}
        self._apply_config()

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UsageError(
                f"the text is not valid Unicode at character {error.start}; supply it as UTF-8"
            ) from None
        if len(text) < _LONG_TEXT:
            encoding = self._inner.encode(text, add_special_tokens=add_special_tokens)
        else:  # this way releases the GIL, so that running requests go on
            (encoding,) = self._inner.encode_batch([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        bos = self.named_tokens.get("bos_token")
        if add_special_tokens and bos and text.startswith(bos) and ids[:1] == ids[1:2]:
            return ids if text.startswith(bos * 2) else ids[1:]
        return ids

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        """Ids that only pad the embedding give no text."""
        text: str = self._inner.decode(ids, skip_special_tokens=skip_special_tokens)
        return text

    @cached_property
    def is_byte_level(self) -> bool:
        decoder = self._inner.decoder
        return decoder is not None and b"ByteLevel" in decoder.__getstate__()

    def token(self, token_id: int) -> str | None:
        token: str | None = self._inner.id_to_token(token_id)
        return token

    def token_id(self, token: str) -> int | None:
        token_id: int | None = self._inner.token_to_id(token)
        return token_id

    @cached_property
    def longest_token(self) -> int:
        return max(map(len, self._inner.get_vocab()), default=1)

    def special_ids(self) -> dict[str, int]:
        added = self._inner.get_added_tokens_decoder()
        return {token.content: token_id for token_id, token in added.items() if token.special}

    def ordinary_tokens(self) -> dict[int, str]:
        """The vocabulary less the added tokens, which fine-tunes rename freely."""
        added = self._inner.get_added_tokens_decoder()
        vocabulary = self._inner.get_vocab(with_added_tokens=False)
        return {token_id: token for token, token_id in vocabulary.items() if token_id not in added}

    def added_tokens(self) -> list[AddedToken]:
        return list(self._inner.get_added_tokens_decoder().values())

    def added_ids(self) -> set[int]:
        return set(self._inner.get_added_tokens_decoder())

    def _apply_config(self) -> None:
        inner, config = self._inner, self.config
        inner.no_padding()
        inner.no_truncation()
        steps = [normalizers.Replace(ESCAPE, ""), inner.normalizer]
        inner.normalizer = normalizers.Sequence([step for step in steps if step is not None])

        known = {token.content for token in inner.get_added_tokens_decoder().values()}
        listed = config.get("added_tokens_decoder") or {}
        for _, entry in sorted(listed.items(), key=lambda item: int(item[0])):
            if entry["content"] not in known:
                flags = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
                inner.add_tokens([AddedToken(entry["content"], **flags)])
                known.add(entry["content"])
        for key, value in config.items():
            content = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(content, str):
                self.named_tokens[key] = content
        inner.add_special_tokens(
            [token for token in self.named_tokens.values() if token not in known]
        )
