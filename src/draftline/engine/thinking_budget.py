"""Closes an answer's reasoning once it has taken as many tokens as it may.

It depends only on the tokens that were committed, so drafts cannot change where that happens.
"""

from collections import deque
from collections.abc import Sequence

from draftline.sampling.grammar import Grammar
from draftline.text.formats.registry import Reasoning
from draftline.text.tokenizer import Tokenizer


class ThinkingBudget:
    def __init__(self, tokens: int, reasoning: Reasoning, tokenizer: Tokenizer) -> None:
        self._left, self._forced = tokens, deque[int]()
        line_break = "" if reasoning.before_content else "\n"
        self._closer: Sequence[int] = tokenizer.encode(line_break + reasoning.closer)
        # A model with channels may start to reason again, and is then sent to its answer's.
        self._final_closer = [*self._closer, *tokenizer.encode(reasoning.before_content)]

    def next_token(self, is_reasoning: bool, grammar: Grammar | None) -> int | None:
        """Returns the token that must come next, if there is one. Call it once for each token."""
        if is_reasoning and not self._forced:
            self._left -= 1
            # A grammar may be holding a call that the reasoning quotes, and that ends first.
            if self._left < 0 and (not grammar or grammar.accepts(self._closer)):
                self._forced += self._closer
                self._closer = self._final_closer
        return self._forced.popleft() if self._forced else None
