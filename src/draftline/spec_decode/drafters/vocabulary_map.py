"""Which of the target's tokens the text of a draft with another tokenizer stands for."""

from array import array
from bisect import bisect_left
from functools import lru_cache, partial
from itertools import accumulate

from draftline.text.token_bytes import TokenBytes
from draftline.text.tokenizer import Tokenizer


class VocabularyMap:
    def __init__(self, draft: Tokenizer, target: Tokenizer, draft_size: int) -> None:
        special = draft.special_ids().keys() & target.special_ids().keys()
        self.draft, self.target = TokenBytes(draft, special), TokenBytes(target, special)
        texts = map(self.draft.spellings.get, range(draft_size))
        self.same_token = array("i", [self.target.tokens.get(text or b"", -1) for text in texts])
        """For each of the draft's tokens, the target's with the same text, or -1."""
        self.split_draft = lru_cache(1 << 15)(partial(_split, self.draft))
        self.first_target_token = lru_cache(1 << 15)(self.target.first)
        # Tokens are numbered roughly by how common they are, so by Zipf's law a token's
        # probability is one over its id.
        self._target_only = sorted(self.target.tokens.keys() - self.draft.tokens.keys())
        weights = (1 / (1 + self.target.tokens[text]) for text in self._target_only)
        self._cumulative = [*accumulate(weights, initial=0.0)]
        self.chance_of_more = lru_cache(1 << 15)(self._chance_of_more)

    def _chance_of_more(self, text: bytes) -> float:
        """Estimates how often the target's token goes on past `text`, where the draft's ends."""
        first = bisect_left(self._target_only, text + b"\0")
        last = bisect_left(self._target_only, text + b"\xff" * 8, first)
        odds = self._cumulative[last] - self._cumulative[first] if text else 0
        token = self.target.tokens.get(text)
        return odds and odds / (odds + (0 if token is None else 1 / (1 + token)))


def _split(vocabulary: TokenBytes, text: bytes) -> list[int]:
    """A word that has a token is nearly always written with it, and the tokenizer is slow."""
    token = vocabulary.tokens.get(text)
    return [token] if token is not None and text[1:].isalpha() else vocabulary.split(text)
