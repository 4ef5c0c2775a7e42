"""Drafts by looking up the end of the text in the prompt and the answer so far.

The search is in `csrc/step/lookup.h`.
"""

from collections.abc import Sequence

from draftline._loops import Lookup
from draftline.sampling.logits import Array
from draftline.spec_decode.base import BaseDrafter, BaseSession, Nodes, SessionContext


class LookupDrafter(BaseDrafter):
    name = "lookup"

    def start(self, context: SessionContext) -> "LookupSession":
        return LookupSession(context)


class LookupSession(BaseSession):
    def __init__(self, context: SessionContext) -> None:
        super().__init__(context)
        self._text = Lookup(context.prompt)

    def propose(self, nodes: Nodes) -> None:
        self._text.propose(self._tree, self._source, nodes)

    def observe(self, tokens: Sequence[int], logits: Array | None) -> None:
        self._text.extend(tokens)
