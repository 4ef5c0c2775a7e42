"""Prefills guesses at a conversation's next prompt while the engine has nothing else to do.

It has no thread. The server and `draftline chat` call it from one of theirs, and the library never.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from draftline.backends.cache.prefix_cache import Requester
from draftline.engine.engine import Engine
from draftline.engine.input_processor import InputProcessor
from draftline.engine.kv_budget import KvBudget
from draftline.engine.next_turn import continuations
from draftline.engine.request import Request
from draftline.engine.scheduler import Scheduler
from draftline.engine.sequence import Sequence
from draftline.logger import log
from draftline.text.chat import Message
from draftline.text.conversation import Conversation

FEWEST_TOKENS = 8
"""Fewer are not worth a pass of their own. This is also the size of a guess's first pass."""

_PASS_SECONDS = 0.2  # which a request may have to wait for
_MAX_GUESSES = 16  # that wait for their turn


@dataclass
class Guess:
    """The next prompt is expected to begin with `conversation` and the `added` messages."""

    conversation: Conversation
    added: list[Message]
    salt: str
    follows: Requester


class IdlePrefill:
    """It is for one thread at a time."""

    def __init__(
        self, inputs: InputProcessor, engine: Engine, budget: KvBudget, scheduler: Scheduler
    ) -> None:
        self._inputs, self._engine, self._budget, self._scheduler = (
            inputs,
            engine,
            budget,
            scheduler,
        )
        self.guesses: list[Guess] = []
        """The last is prefilled first."""

    def expect(
        self, conversation: Conversation, request: Request, answer: Mapping[str, Any]
    ) -> None:
        """Adds the guesses that follow an answer, and drops those that its request has settled."""
        salt, requester = request.params.cache_salt, request.requester
        beginnings = requester.history.beginnings
        kept = [
            guess
            for guess in self.guesses
            if guess.salt != salt or guess.follows.history.whole not in beginnings
        ]
        for added in reversed(continuations(conversation, answer)):
            kept.append(Guess(conversation, added, salt, requester))
        self.guesses = kept[-_MAX_GUESSES:]

    def run(self, until: Callable[[], object]) -> None:
        """Returns when no guess is left, or within a pass of a request's arrival or of `until`.
        A guess that is cut short goes on from there next time."""

        def must_yield() -> bool:
            return bool(until()) or not self._scheduler.idle

        def prefill_last() -> None:
            if self._prefill(self.guesses[-1], must_yield):
                self.guesses.pop()

        while self.guesses and not must_yield():
            try:
                self._scheduler.between_steps(prefill_last, unless=must_yield)
            except Exception as error:  # a request would meet the same fault, and report it
                log.debug("a next turn is not prefilled:", exc_info=error)
                self.guesses.pop()

    def _prefill(self, guess: Guess, must_yield: Callable[[], bool]) -> bool:
        """Returns whether it is over, as it also is if it does not fit."""
        if not self._engine.target.info.batch_invariant:  # answers would depend on the pauses
            return True
        request = self._inputs.guess(guess.conversation, guess.added, guess.salt, guess.follows)
        seq = self._engine.admit(request, ())
        if seq.uncomputed < FEWEST_TOKENS or not self._budget.make_room([seq], for_guess=True):
            return True
        try:
            self._run_passes(seq, must_yield)
        finally:
            self._engine.release(seq)
        return not seq.uncomputed

    def _run_passes(self, seq: Sequence, must_yield: Callable[[], bool]) -> None:
        tokens, most = FEWEST_TOKENS, self._engine.target.info.prefill_chunk
        while seq.uncomputed and not must_yield():
            start = time.perf_counter()
            (result,) = self._engine.step([(seq, min(tokens, seq.uncomputed))])
            if isinstance(result, Exception):
                raise result
            fitting = int(tokens * _PASS_SECONDS / (time.perf_counter() - start))
            tokens = max(min(fitting, 2 * tokens, most), FEWEST_TOKENS // 2)
