"""Drafts by looking up the end of the text in the prompt and the answer so far.

An agent copies a file without the line numbers that its tool showed, and often escaped, inside a
JSON string. Its tokens then leave the prompt's at every line. So the prompt is also searched in
those spellings. The search is in `csrc/step/lookup.h`.
"""

import json
import re
import time
from collections.abc import Callable, Sequence

from draftline._loops import Lookup
from draftline.sampling.logits import Array
from draftline.spec_decode.base import BaseDrafter, BaseSession, Nodes, SessionContext
from draftline.text.tokenizer import Tokenizer

_RESPELLED_TOKENS = 16_000  # at the prompt's end. Each spelling of so many takes about 40 ms
_REST = 3  # after respelling one prompt, as a multiple of the time that it took
_FEWEST_NUMBERED_LINES = 4
# A template may have escaped a tool's result, so a line may also begin after a backslash and an n.
_NUMBERED_LINE = re.compile(r"(?m)(^|\\n) *L?\d+(?:\t|\\t|\u2192|( ?[|:]))")


class LookupDrafter(BaseDrafter):
    name = "lookup"

    def __init__(self, tokenizer: Tokenizer | None = None) -> None:
        """With no `tokenizer` it matches only the prompt's own tokens."""
        self.tokenizer, self._rests_until = tokenizer, 0.0

    def start(self, context: SessionContext) -> "LookupSession":
        return LookupSession(self, context)

    def respell_if_rested(self, work: Callable[[Tokenizer], None]) -> None:
        """Many long prompts that start together must not hold up a step, so they take turns."""
        if self.tokenizer and (start := time.perf_counter()) >= self._rests_until:
            work(self.tokenizer)
            end = time.perf_counter()
            self._rests_until = end + _REST * (end - start)


class LookupSession(BaseSession):
    def __init__(self, drafter: LookupDrafter, context: SessionContext) -> None:
        super().__init__(context)
        self._drafter, self._text = drafter, Lookup(context.prompt)
        self._unread = context.prompt[-_RESPELLED_TOKENS:]
        self._to_escape, self._has_escapes = "", False  # most answers never show one

    def propose(self, nodes: Nodes) -> None:
        self._text.propose(self._tree, self._source, nodes)

    def observe(self, tokens: Sequence[int], logits: Array | None) -> None:
        self._text.extend(tokens)
        if (tokenizer := self._drafter.tokenizer) and (self._unread or self._to_escape):
            self._has_escapes = self._has_escapes or "\\" in tokenizer.decode(tokens)
            if self._unread or self._has_escapes:
                self._drafter.respell_if_rested(self._respell)

    def _respell(self, tokenizer: Tokenizer) -> None:
        if self._unread:
            prompt, self._unread = tokenizer.decode(self._unread), ()
            self._to_escape = without_line_numbers(prompt)
            if self._to_escape != prompt:
                self._text.add_source(tokenizer.encode(self._to_escape))
        if self._has_escapes:
            escaped, self._to_escape = json.dumps(self._to_escape, ensure_ascii=False), ""
            self._text.add_source(tokenizer.encode(escaped))


def without_line_numbers(text: str) -> str:
    """As `cat -n`, `grep -n` and agents' own tools write them."""
    numbered = [*_NUMBERED_LINE.finditer(text)]
    if len(numbered) < _FEWEST_NUMBERED_LINES:
        return text
    # After a bar or a colon, a space belongs to the number if every line that has text has one.
    following = {text[found.end() : found.end() + 1] for found in numbered if found[2]}
    space = " ?" if following <= {" ", "\n", "\\", ""} else ""
    return re.sub(f"{_NUMBERED_LINE.pattern}(?(2){space})", r"\1", text)
