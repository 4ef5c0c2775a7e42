"""Drafts with a model that has another tokenizer, by way of the bytes of the text.

Its distribution is mapped into the target's vocabulary. A poor mapping costs only speed.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple, cast

from draftline._loops import DraftTree, Tree, likeliest
from draftline.backends.model import Model, Output
from draftline.checkpoint.protocol import Checkpoint
from draftline.errors import DraftlineError
from draftline.sampling.logits import Array, Picks, draft_rows
from draftline.spec_decode.base import ROOT, BaseSession, Nodes, SessionContext
from draftline.spec_decode.drafters.draft_model import ModelDrafter, ModelSession
from draftline.spec_decode.drafters.vocabulary_map import VocabularyMap
from draftline.text.tokenizer import ESCAPE, Tokenizer

_OPEN_TOKENS = 2  # at the end of a long word, which what follows may yet merge with
_LONG_WORD = 32  # bytes
_COMMIT_DEPTH = 16  # committing drops the last word from the cache, so it waits for so many tokens
_PROMPT_END_BYTES = 8192  # read from each end of a prompt, which is more than the draft prefills
_WIDTH = 8  # guesses from one distribution that are tokenised in their context
_TAIL = 120  # further ones, if the request may prefer an unlikely token
_LOOKAHEAD = 4  # the most draft tokens that are added to finish one of the target's
_WORTH_A_PASS = 0.12  # the probability that a further draft token has to bear on
_WORTH_SPLITTING = 0.02  # the same for tokenising a guess that is no token of the target's
_SPLIT_TOKEN = 0.03  # how often the target writes as two tokens what it has one for
_UNLISTED = 1e-3  # the probability of a token that is not among the guesses

_Place = tuple[int, bytes]
"""A point in the text: a node of the draft's tree, and the bytes of the last word after it."""


class _Guess(NamedTuple):
    probability: float
    text: bytes  # that it adds to the target's
    parent: int = -1  # in the draft's tree, or -1 if the text is known to end here
    token: int = -1  # the draft's last one for the text


class CrossTokenizerDrafter(ModelDrafter):
    def __init__(
        self, name: str, revision: str | None, model: Model, draft: Checkpoint, target: Tokenizer
    ) -> None:
        super().__init__(name, revision, model, draft.tokenizer)
        self.map = VocabularyMap(draft.tokenizer, target, model.info.vocab_size)
        self._template = draft.chat_template
        self._opening = draft.tokenizer.encode("", add_special_tokens=True)[:1]

    def start(self, context: SessionContext) -> BaseSession:
        text, draft = self._prompt_text(context), self.map.draft
        if len(text) > 2 * _PROMPT_END_BYTES:
            text = text[:_PROMPT_END_BYTES] + text[-_PROMPT_END_BYTES:]
        tokens = draft.split(text)
        if tokens[:1] != self._opening:
            tokens = self._opening + tokens
        return CrossTokenizerSession(self, tokens or draft.split(b"\n") or [0], context)

    def propose_for(self, queries: Sequence[tuple[Any, Nodes]]) -> None:
        """All the translations advance together, so that each round takes one pass."""
        running = [(session.draft, session.translate(nodes)) for session, nodes in queries]
        while wanted := [(draft, nodes) for draft, work in running if (nodes := next(work, None))]:
            super().propose_for(wanted)

    def _prompt_text(self, context: SessionContext) -> bytes:
        """A conversation is put in the draft's own chat template, if that takes it."""
        if context.messages:
            with suppress(DraftlineError):
                return self._template.render(context.messages, None).replace(ESCAPE, "").encode()
        return self.map.target.of(context.prompt)


class _DraftSession(ModelSession):
    """The draft model in its own tokens, on a tree that lasts for several steps."""

    def __init__(self, drafter: ModelDrafter, context: SessionContext) -> None:
        super().__init__(drafter, context)
        params = context.sampler.params
        has_tail = params.temperature or params.logit_bias or context.sampler.grammar
        self._width, self.picks = _WIDTH + _TAIL * bool(has_tail), dict[int, Picks]()

    def take(self, nodes: Nodes, output: Output) -> None:
        self.picks.update(zip(nodes, likeliest(draft_rows(output.rows), self._width), strict=True))


class CrossTokenizerSession(BaseSession):
    """Tokenizers do not merge across the start of a word. So only the last word is tokenised
    again with each of the target's tokens, and reaches the draft as a path in its own."""

    def __init__(
        self, drafter: CrossTokenizerDrafter, prompt: list[int], context: SessionContext
    ) -> None:
        super().__init__(context)
        self._map = drafter.map
        settled = tuple(prompt[: max(len(prompt) - _OPEN_TOKENS, 1)])
        self._draft_tree = tree = Tree(settled[-1])
        own_context = replace(context, prompt=settled, tree=cast(DraftTree, tree))
        self.draft = _DraftSession(drafter, own_context)
        self._places = {ROOT: (ROOT, self._map.draft.of(prompt[len(settled) :]))}

    @property
    def backlog(self) -> int:
        return self.draft.backlog

    def observe(self, tokens: Sequence[int], logits: Array | None) -> None:
        node, word = self._places[ROOT]
        for token in tokens:
            node, word = self._after(node, word, token)
        if self._draft_tree.depth(node) >= _COMMIT_DEPTH:
            settled = self._draft_tree.path(node)
            self.draft.observe(settled, None)
            self._draft_tree.reset(settled[-1])
            node, self.draft.picks = ROOT, {}
        self._places = {ROOT: (node, word)}

    def close(self) -> None:
        self.draft.close()

    def translate(self, nodes: Nodes) -> Iterator[list[int]]:
        """Yields the nodes of the draft's tree that it needs computed next. Then it proposes."""
        spellings = [self._spellings(*self._place_of(node)) for node in nodes]
        yield [end for ends in spellings for end in ends]
        guesses, tails = zip(*map(self._next_tokens, spellings), strict=True)
        for _ in range(_LOOKAHEAD):
            unfinished = [
                (others, guess, self._draft_tree.add(guess.parent, guess.token))
                for others in guesses
                for guess in others
                if guess.probability > _WORTH_A_PASS and self._is_unfinished(guess)
            ]
            if not unfinished:
                break
            yield [end for _, _, end in unfinished]
            for others, guess, end in unfinished:  # it is shared among the tokens that could follow
                longer = self._guesses_after(end, guess.probability, guess.text)
                rest = guess.probability - sum(other.probability for other in longer)
                others.remove(guess)
                others += [*longer, _Guess(rest, guess.text)]
        rows = [*map(self._target_picks, guesses, nodes, tails)]
        self._sampler.propose(self._tree, self._source, nodes, rows)

    def _is_unfinished(self, guess: _Guess) -> bool:
        chance = self._map.chance_of_more(guess.text) if guess.parent >= 0 else 0
        return guess.probability * chance > _WORTH_A_PASS

    def _place_of(self, node: int) -> _Place:
        if node not in self._places:
            before = self._place_of(self._tree.parent(node))
            self._places[node] = self._after(*before, self._tree.token(node))
        return self._places[node]

    def _after(self, node: int, word: bytes, token: int) -> _Place:
        """Returns the place after one more of the target's tokens."""
        text = self._map.target.spellings.get(token, b"")
        if text[:1] == b" " and text[1:2].strip() and word[-1:].strip():  # it starts a word
            return self._spelled(node, word), text
        if len(word) > _LONG_WORD:
            node, word = self._spelled(node, word), b""
            for _ in range(min(_OPEN_TOKENS, self._draft_tree.depth(node))):
                word = self._map.draft.of([self._draft_tree.token(node)]) + word
                node = self._draft_tree.parent(node)
        return node, word + text

    def _spelled(self, node: int, text: bytes) -> int:
        """Returns the node at the end of the draft's tokens for `text`, which follows `node`."""
        return reduce(self._draft_tree.add, self._map.split_draft(text), node)

    def _spellings(self, node: int, word: bytes) -> list[int]:
        """How white space at the end is tokenised can depend on whether a word follows."""
        ends = [self._spelled(node, word)]
        if word[-2:].isspace():
            tokens = self._map.split_draft(word + b"A")[:-1]
            if self._map.draft.of(tokens) == word:
                ends.append(reduce(self._draft_tree.add, tokens, node))
        return [*dict.fromkeys(ends)]

    def _next_tokens(self, ends: Sequence[int]) -> tuple[list[_Guess], Picks]:
        """Returns the likeliest ways to go on by one of the draft's tokens, and the tail of those.

        The text may end inside what is one token to the draft. So beside the tokens that follow
        its last one, those that would take that one's place and go further count too.
        """
        tree, spellings, guesses = self._draft_tree, self._map.draft.spellings, list[_Guess]()
        fork, last = tree.parent(ends[0]), spellings.get(tree.token(ends[0]), b"")
        for token, share in self.draft.picks.get(fork, [])[:_WIDTH] if last else ():
            if (text := spellings.get(token, b"")).startswith(last) and text != last:
                guesses.append(_Guess(share, text[len(last) :], fork, token))
        weights = [1.0]
        if guesses or len(ends) > 1:
            weights = [self._probability(end, tree.depth(ends[0]) - 1) for end in ends]
        total = sum(weights) + sum(guess.probability for guess in guesses)
        guesses = [guess._replace(probability=guess.probability / total) for guess in guesses]
        for end, weight in zip(ends, weights, strict=True):
            guesses += self._guesses_after(end, weight / total, b"")
        tail, scale = self.draft.picks.get(ends[0], [])[_WIDTH:], weights[0] / total
        return guesses, [(self._map.same_token[token], scale * share) for token, share in tail]

    def _guesses_after(self, node: int, probability: float, text: bytes) -> list[_Guess]:
        spellings = self._map.draft.spellings
        return [
            _Guess(probability * share, text + spellings.get(token, b""), node, token)
            for token, share in self.draft.picks.get(node, [])[:_WIDTH]
        ]

    def _probability(self, node: int, depth: int) -> float:
        """Returns that of the draft's tokens from `depth` down to `node`."""
        tree, product = self._draft_tree, 1.0
        for _ in range(tree.depth(node) - depth):
            token, node = tree.token(node), tree.parent(node)
            product *= dict(self.draft.picks.get(node, ())).get(token, _UNLISTED)
        return product

    def _target_picks(self, guesses: Sequence[_Guess], node: int, tail: Picks) -> Picks:
        """Returns the probability of each of the target's tokens that a guess begins with."""
        tokens, spellings = self._map.target.tokens, self._map.target.spellings
        before, found = spellings.get(self._tree.token(node), b""), dict[int, float]()
        for probability, text, _, _ in guesses:
            if (token := tokens.get(text)) is None and probability > _WORTH_SPLITTING:
                token = self._map.first_target_token(text)
            if token is not None and probability > 0:
                is_split = before and before + spellings[token] in tokens
                found[token] = found.get(token, 0) + probability * (_SPLIT_TOKEN if is_split else 1)
        scale = sum([guess.probability for guess in guesses]) / (sum(found.values()) or 1)
        picks = [(token, probability * scale) for token, probability in found.items()]
        return picks + [pick for pick in tail if pick[0] not in found]
