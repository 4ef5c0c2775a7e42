"""Drafts with a model that has another tokenizer, by way of the bytes of the text.

Its distribution is mapped into the target's vocabulary. A poor mapping costs only speed.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftline.backends.model import Model
from draftline.checkpoint.protocol import Checkpoint
from draftline.errors import DraftlineError
from draftline.sampling.arrays import Array, to_host
from draftline.spec_decode.base import BaseSession, EngineContext
from draftline.spec_decode.drafters.draft_model import ModelDrafter, ModelSession
from draftline.spec_decode.drafters.network import NetworkDrafter
from draftline.spec_decode.drafters.vocabulary_map import VocabularyMap
from draftline.spec_decode.protocol import Path
from draftline.text.tokenizer import ESCAPE, Tokenizer

_OPEN_TOKENS = 2  # at the end of the text, which what follows may yet merge with
_OPEN_BYTES = 64  # committing drops the open tokens from the cache, so it waits for this much
_PROMPT_END_BYTES = 8192  # read from each end of a prompt, which is more than the draft prefills
_WIDTH = 12  # guesses from one distribution that are tokenised in their context
_LOOKAHEAD = 4  # the most draft tokens that are added to finish one of the target's
_WORTH_A_PASS = 0.12  # the probability that a further draft token has to bear on
_SPLIT_TOKEN = 0.03  # how often the target writes as two tokens what it has one for

Probabilities = NDArray[np.float32]


class _Guess(NamedTuple):
    probability: float
    path: Path  # in the draft's tokens; empty once it is known to end here
    text: bytes  # that it adds to the target's


class CrossTokenizerDrafter(NetworkDrafter[Model]):
    cross_tokenizer = True
    max_backlog = ModelDrafter.max_backlog

    def __init__(
        self, name: str, revision: str | None, model: Model, own: Checkpoint, target: Tokenizer
    ) -> None:
        super().__init__(name, revision, model)
        self.draft = ModelDrafter(name, revision, model)
        self.prefix_cache = self.draft.prefix_cache
        self.map = VocabularyMap(own.tokenizer, target)
        self._template = own.chat_template
        self._opening = own.tokenizer.encode("", add_special_tokens=True)[:1]

    def start(self, context: EngineContext) -> BaseSession:
        text, own = self._prompt_text(context), self.map.own
        if len(text) > 2 * _PROMPT_END_BYTES:
            text = text[:_PROMPT_END_BYTES] + text[-_PROMPT_END_BYTES:]
        tokens = own.split(text)
        if tokens[:1] != self._opening:
            tokens = self._opening + tokens
        return CrossTokenizerSession(self, tokens or own.split(b"\n") or [0], context)

    def prepare(self, queries: Sequence[tuple["CrossTokenizerSession", Sequence[Path]]]) -> None:  # type: ignore[override]
        """All the translations advance together, so that each round takes one pass."""
        running = [
            (session.draft, session.translate(path))
            for session, paths in queries
            for path in paths
            if path not in session.logits
        ]
        while running:
            wanted: dict[ModelSession, list[Path]] = defaultdict(list)
            rounds = [(draft, work, next(work, None)) for draft, work in running]
            running = [(draft, work) for draft, work, paths in rounds if paths]
            for draft, _, paths in rounds:
                if paths:
                    wanted[draft] += paths
            self.draft.prepare(list(wanted.items()))

    def _prompt_text(self, context: EngineContext) -> bytes:
        """A conversation is put in the draft's own chat template, if that takes it."""
        if context.messages:
            with suppress(DraftlineError):
                return self._template.render(context.messages, None).replace(ESCAPE, "").encode()
        return self.map.target.of(context.prompt)


class CrossTokenizerSession(BaseSession):
    """The draft is committed to all but the end of the text. That end is tokenised again with
    each path, and reaches the draft as a path in its own tokens."""

    def __init__(
        self, drafter: CrossTokenizerDrafter, prompt: list[int], context: EngineContext
    ) -> None:
        self._prepare, self._map, self._vocab_size = (
            drafter.prepare,
            drafter.map,
            context.vocab_size,
        )
        self._own, self._target = drafter.map.own, drafter.map.target
        settled = prompt[: max(len(prompt) - _OPEN_TOKENS, 1)]
        self.draft = ModelSession(drafter.draft, settled, context)
        self._settled, self._rest = self._own.of(settled[-1:]), self._own.of(prompt[len(settled) :])
        self._last_token = context.prompt[-1]
        self.logits: dict[Path, Array] = {}
        self._softmaxes: dict[Path, Probabilities] = {}

    @property
    def backlog(self) -> int:
        return self.draft.backlog

    def propose(self, paths: Sequence[Path]) -> list[Array]:
        self._prepare([(self, paths)])
        return [self.logits.pop(path, ()) for path in paths]

    def observe(self, tokens: Sequence[int]) -> None:
        self._rest += self._target.of(tokens)
        self._last_token, self.logits, self._softmaxes = tokens[-1], {}, {}
        if len(self._rest) > _OPEN_BYTES:
            own = self._own.split(self._rest, self._settled)
            if settled := own[:-_OPEN_TOKENS]:
                self.draft.observe(settled)
                self._settled = self._own.of(settled[-1:])
                self._rest = self._own.of(own[-_OPEN_TOKENS:])

    def close(self) -> None:
        self.draft.close()

    def translate(self, path: Path) -> Iterator[list[Path]]:
        """Yields the draft's paths that it needs computed next, and ends by setting `logits`."""
        spellings = self._spellings(self._rest + self._target.of(path))
        yield spellings
        if not all(map(len, self.draft.propose(spellings))):  # past the end of its context
            return
        guesses, tail = self._next_tokens(spellings)
        for _ in range(_LOOKAHEAD):
            unfinished = [
                guess
                for guess in guesses
                if guess.probability > _WORTH_A_PASS
                and guess.probability * self._map.chance_of_more(guess.text) > _WORTH_A_PASS
                and guess.path
            ]
            if not unfinished:
                break
            yield [guess.path for guess in unfinished]
            guesses = [guess for guess in guesses if guess not in unfinished]
            guesses += (longer for guess in unfinished for longer in self._longer(guess))
        self.logits[path] = self._map.logits(tail, self._tokens(guesses, path), self._vocab_size)

    def _tokens(self, guesses: Sequence[_Guess], path: Path) -> dict[int, float]:
        """The probability of each of the target's tokens that a guess begins with."""
        before, found = self._target.of(path[-1:] or [self._last_token]), dict[int, float]()
        for probability, _, text in guesses:
            if (token := self._map.first_token(text)) is None:
                continue
            if before and self._target.token_for(before + self._target.of([token])) is not None:
                probability *= _SPLIT_TOKEN
            found[token] = found.get(token, 0) + probability
        return found

    def _spellings(self, text: bytes) -> list[Path]:
        """How white space at the end is tokenised can depend on whether a word follows."""
        spellings = [tuple(self._own.split(text, self._settled))]
        if text[-2:].isspace():
            before_word = tuple(self._own.split(text + b"A", self._settled)[:-1])
            if before_word != spellings[0] and self._own.of(before_word) == text:
                spellings.append(before_word)
        return spellings

    def _next_tokens(self, spellings: Sequence[Path]) -> tuple[list[_Guess], Probabilities]:
        """The likeliest ways to go on by one of the draft's tokens, and the probabilities of the
        tokens that those leave out.

        The text may end inside what is one token to the draft. So beside the tokens that follow
        its last one, those that would take that one's place and go further count too.
        """
        usual, guesses, weights = spellings[0], [], [1.0]
        if last := self._own.of(usual[-1:]):
            fork = len(usual) - 1
            weights = [self._probability(spelling, fork) for spelling in spellings]
            instead = self._probabilities(usual[:-1])
            longer = self._map.own_extending(last)
            longer = longer[longer < len(instead)]
            for index, probability in _likeliest(instead[longer]):
                token = int(longer[index])
                added = self._own.of([token])[len(last) :]
                guesses.append(_Guess(probability, (*usual[:-1], token), added))
        total = sum(weights) + sum(guess.probability for guess in guesses) + 1e-30
        guesses = [guess._replace(probability=guess.probability / total) for guess in guesses]
        tails = []
        for spelling, weight in zip(spellings, weights, strict=False):
            tail = self._probabilities(spelling) * np.float32(weight / total)
            for token, probability in _likeliest(tail):
                guesses.append(_Guess(probability, (*spelling, token), self._own.of([token])))
                tail[token] = 0
            tails.append(tail)
        return guesses, sum(tails[1:], tails[0])

    def _longer(self, guess: _Guess) -> list[_Guess]:
        """Divides its probability among the tokens that could follow. The rest ends there."""
        longer = [
            _Guess(
                guess.probability * share, (*guess.path, token), guess.text + self._own.of([token])
            )
            for token, share in _likeliest(self._probabilities(guess.path))
        ]
        rest = guess.probability - sum(other.probability for other in longer)
        return [*longer, _Guess(max(rest, 0), (), guess.text)]

    def _probability(self, path: Path, start: int) -> float:
        """Of the path's tokens from `start` on."""
        product = 1.0
        for depth in range(start, len(path)):
            product *= float(self._probabilities(path[:depth])[path[depth] :][:1].sum())
        return product

    def _probabilities(self, path: Path) -> Probabilities:
        if path not in self._softmaxes:
            logits = to_host(self.draft.propose([path])[0]).astype(np.float32, copy=False)
            weights = logits - logits.max(initial=-np.inf)
            np.exp(weights, out=weights)
            self._softmaxes[path] = np.multiply(weights, 1 / (weights.sum() or 1), out=weights)
        return self._softmaxes[path]


def _likeliest(probabilities: Probabilities) -> list[tuple[int, float]]:
    places = np.flatnonzero(probabilities > probabilities.max(initial=0) / 1000)
    if len(places) > _WIDTH:
        places = places[np.argpartition(probabilities[places], -_WIDTH)[-_WIDTH:]]
    return list(zip(places.tolist(), probabilities[places].tolist(), strict=True))
