"""One request's drafters, and the tree that they grow in each step.

Every call to a drafter goes through here. After one fails, the request goes on without it.
"""

import traceback
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from draftline.errors import one_line
from draftline.logger import log
from draftline.sampling.logits import Array
from draftline.spec_decode.base import BaseDrafter, BaseSession, Nodes, SessionContext


class Draft(NamedTuple):
    """The tree that a target pass checks, parents first. Node 0 is the last committed token, so a
    draft with that alone is plain decoding."""

    tokens: Sequence[int]
    parents: Sequence[int] = (-1,)
    depths: Sequence[int] = (0,)
    drafters: Sequence[str] = ("",)
    accept_probabilities: Sequence[float] = (1,)


class Speculation:
    generated = remaining = 0
    """The request's tokens so far, and the most that it may still generate."""

    def __init__(self, drafters: Mapping[int, BaseDrafter], context: SessionContext) -> None:
        """`drafters` are keyed by source: a number that is the same for every request."""
        self.tree, self.drafters = context.tree, drafters
        self.sessions: dict[int, BaseSession] = {}
        self.grammar = context.sampler.grammar
        self._names = {-1: ""} | {source: drafter.name for source, drafter in drafters.items()}
        for source, drafter in drafters.items():
            try:
                self.sessions[source] = drafter.start(replace(context, source=source))
            except Exception as error:
                self.drop(source, error)
        self.tree.sources = [*self.sessions]

    def backlog(self, source: int) -> int:
        try:
            return self.sessions[source].backlog
        except Exception:  # the call that follows will report it
            return 0

    def choose(self, size: int) -> Draft:
        """Returns the draft of the `size` likeliest nodes."""
        tokens, parents, depths, sources, probabilities = self.tree.choose(size)
        return Draft(
            tokens, parents, depths, [*map(self._names.__getitem__, sources)], probabilities
        )

    def observe(self, tokens: Sequence[int], logits: Array | None) -> None:
        for source, session in [*self.sessions.items()]:
            try:
                session.observe(tokens, logits)
            except Exception as error:
                self.drop(source, error)

    def close(self) -> None:
        for source in [*self.sessions]:
            self.drop(source)

    def drop(self, source: int, error: Exception | None = None) -> None:
        """Ends one drafter's part in the request."""
        if error:
            drafter, cause = self.drafters[source], f"{type(error).__name__}: {one_line(error)}"
            log.warning("the drafter %s failed (%s); going on without it", drafter.name, cause)
            log.debug("its traceback:", exc_info=error)
            drafter.failure = "".join(traceback.format_exception(error))
        session = self.sessions.pop(source, None)
        self.tree.sources = [*self.sessions]
        self.tree.retire(source)
        try:
            if session:
                session.close()
        except Exception as failure:
            self.drop(source, failure)


def ask(source: int, queries: Sequence[tuple[Speculation, Nodes]]) -> list[float]:
    """Makes one call to a drafter. Returns its best accept probability at each node."""
    calls, best = [], []
    for speculation, nodes in queries:
        if not (speculation.grammar and speculation.grammar.overtime.is_spent):
            calls.append((speculation.sessions[source], nodes))
    try:
        queries[0][0].drafters[source].propose_for(calls)
    except Exception as error:
        for speculation, _ in queries:
            speculation.drop(source, error)
    for speculation, nodes in queries:
        best += speculation.tree.settle(source, nodes)
    return best
