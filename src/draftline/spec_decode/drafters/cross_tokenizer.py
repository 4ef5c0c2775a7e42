"""Drafts with a model that has another tokenizer, by way of the bytes of the text.

Its guesses reach the engine as picks, so a poor translation costs speed and nothing else.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np

from draftline.backends.model import Model
from draftline.sampling.arrays import to_host, top_probabilities
from draftline.sampling.logits_processors import softmax
from draftline.spec_decode.base import BaseSession
from draftline.spec_decode.drafters.draft_model import ModelDrafter, ModelSession
from draftline.spec_decode.protocol import DraftContext, Path, Pick
from draftline.text.token_bytes import TokenBytes
from draftline.text.tokenizer import Tokenizer

_OPEN_TOKENS = 2  # at the end of the text, which what follows may yet merge with
_OPEN_BYTES = 64  # committing drops the open tokens from the cache, so it waits for this much
_WIDTH = 3
_LOOKAHEAD = 3  # the most draft tokens that are added to finish one of the target's


class CrossTokenizerDrafter(ModelDrafter):
    cross_tokenizer = True
    batches = False

    def __init__(
        self, name: str, revision: str | None, model: Model, own: Tokenizer, target: Tokenizer
    ) -> None:
        super().__init__(name, revision, model)
        special = own.special_ids().keys() & target.special_ids().keys()
        self.own, self.target = TokenBytes(own, special), TokenBytes(target, special)
        self.may_go_on = lru_cache(1 << 16)(partial(_may_go_on, self.own, self.target))
        self._opening = own.encode("", add_special_tokens=True)[:1]

    def start(self, context: DraftContext) -> BaseSession:
        tokens = self.own.split(self.target.of(context.prompt))
        if tokens[:1] != self._opening:
            tokens = self._opening + tokens
        return CrossTokenizerSession(self, tokens or self.own.split(b"\n") or [0], context)


def _may_go_on(own: TokenBytes, target: TokenBytes, text: bytes) -> bool:
    """Whether the target has a fair chance of a longer token there, which the draft lacks. Tokens
    are numbered roughly by how common they are, so by Zipf's law probability is one over the id."""
    longer = [
        token for token in target.extending(text) if own.token_for(target.of([token])) is None
    ]
    token = target.token_for(text)
    return sum(1 / (1 + rank) for rank in longer) > (0 if token is None else 0.05 / (1 + token))


class CrossTokenizerSession(BaseSession):
    """The draft is committed to all but the end of the text. That end is tokenised again with
    each path, and reaches the draft as a path in its own tokens."""

    def __init__(
        self, drafter: CrossTokenizerDrafter, prompt: list[int], context: DraftContext
    ) -> None:
        self._own, self._target, self._may_go_on = drafter.own, drafter.target, drafter.may_go_on
        settled = prompt[: max(len(prompt) - _OPEN_TOKENS, 1)]
        self._draft = ModelSession(drafter, settled, context.cache_salt)
        self._settled, self._rest = self._own.of(settled[-1:]), self._own.of(prompt[len(settled) :])
        self._last_token = context.prompt[-1]

    @property
    def backlog(self) -> int:
        return self._draft.backlog

    def propose(self, paths: Sequence[Path]) -> list[list[Pick]]:
        texts = (self._rest + self._target.of(path) for path in paths)
        own_paths = [tuple(self._own.split(text, self._settled)) for text in texts]
        self._draft.propose(own_paths)  # one pass for all; what is asked again is remembered
        return [self._picks(*both) for both in zip(paths, own_paths, strict=True)]

    def observe(self, tokens: Sequence[int]) -> None:
        self._rest += self._target.of(tokens)
        self._last_token = tokens[-1]
        if len(self._rest) > _OPEN_BYTES:
            own = self._own.split(self._rest, self._settled)
            if settled := own[:-_OPEN_TOKENS]:
                self._draft.observe(settled)
                self._settled = self._own.of(settled[-1:])
                self._rest = self._own.of(own[-_OPEN_TOKENS:])

    def close(self) -> None:
        self._draft.close()

    def _picks(self, path: Path, own_path: Path) -> list[Pick]:
        before = self._target.of(path[-1:] or [self._last_token])
        probabilities: dict[int, float] = defaultdict(float)
        for rank, (probability, further, text) in enumerate(self._continuations(own_path)):
            if rank == 0:
                text = self._finish(further, text)
            if (token := self._target.first(text, before)) is not None:
                probabilities[token] += probability
        return [Pick(*pair) for pair in probabilities.items()]

    def _continuations(self, path: Path) -> list[tuple[float, Path, bytes]]:
        """The likeliest ways to go on, as (probability, the draft's path, the bytes that it adds).

        The text may end inside what is one token to the draft. So beside the tokens that follow
        its last one, those that would take that one's place and go further count too.
        """
        after, instead = self._draft.propose([path, path[:-1]])
        if not len(after):  # past the end of its context
            return []
        found, share = [], 1.0
        if last := self._own.of(path[-1:]):
            probabilities = to_host(softmax(instead))
            longer = np.array(
                [token for token in self._own.extending(last) if token < len(probabilities)], int
            )
            own = probabilities[path[-1]] if path[-1] < len(probabilities) else 0
            total = own + probabilities[longer].sum() + 1e-30
            share = own / total
            for token in longer[np.argsort(probabilities[longer])[-_WIDTH:]].tolist():
                added = self._own.of([token])[len(last) :]
                found.append((probabilities[token] / total, (*path[:-1], token), added))
        for token, probability in top_probabilities(after[None], 1, _WIDTH)[0]:
            found.append((share * probability, (*path, token), self._own.of([token])))
        return sorted(found, reverse=True)[:_WIDTH]

    def _finish(self, path: Path, text: bytes) -> bytes:
        """Drafts on while one of the target's tokens could be longer than `text`. If the guess
        is drafted further, that needs the same tokens computed."""
        for _ in range(_LOOKAHEAD):
            if not text or not self._may_go_on(text):
                break
            (logits,) = self._draft.propose([path])
            if not len(logits):
                break
            path = (*path, int(logits.argmax()))
            text += self._own.of(path[-1:])
        return text
