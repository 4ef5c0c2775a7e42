"""Which of the target's tokens the text of a draft with another tokenizer stands for."""

from collections.abc import Mapping
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from draftline.text.token_bytes import TokenBytes
from draftline.text.tokenizer import Tokenizer

_FLOOR = 1e-9  # the probability of a token that the draft cannot spell in one of its own


class VocabularyMap:
    def __init__(self, own: Tokenizer, target: Tokenizer) -> None:
        special = own.special_ids().keys() & target.special_ids().keys()
        self.own, self.target = TokenBytes(own, special), TokenBytes(target, special)
        shared = np.array(self.own.shared_with(self.target), np.int64).reshape(-1, 2)
        self._own_ids, self._target_ids = shared.T.copy()
        cached = lru_cache(1 << 15)
        self.chance_of_more = cached(partial(_chance_of_more, self.own, self.target))
        self.first_token = cached(partial(_first_token, self.target))
        self.own_extending = lru_cache(1 << 10)(partial(_extending, self.own))

    def logits(
        self, by_own_token: NDArray[np.float32], by_target_token: Mapping[int, float], size: int
    ) -> NDArray[np.float32]:
        """The log of the sum of two sets of probabilities. Of the first, only tokens that both
        vocabularies have are counted."""
        row = np.full(max(size, self.target.size), _FLOOR, np.float32)
        known = np.searchsorted(self._own_ids, len(by_own_token))
        row[self._target_ids[:known]] = by_own_token[self._own_ids[:known]] + np.float32(_FLOOR)
        row[list(by_target_token)] += np.array(list(by_target_token.values()), np.float32)
        return np.log(row, out=row)


def _extending(tokens: TokenBytes, text: bytes) -> NDArray[np.int64]:
    return np.array(tokens.extending(text), np.int64)


def _chance_of_more(own: TokenBytes, target: TokenBytes, text: bytes) -> float:
    """That the target's token goes on past `text`, where the draft's has ended. Tokens are
    numbered roughly by how common they are, so by Zipf's law probability is one over the id."""
    longer = target.extending(text) if text else ()
    odds = sum(1 / (1 + token) for token in longer if own.token_for(target.of([token])) is None)
    token = target.token_for(text)
    return odds and odds / (odds + (0 if token is None else 1 / (1 + token)))


def _first_token(target: TokenBytes, text: bytes) -> int | None:
    token = target.token_for(text)
    return target.first(text) if token is None else token
