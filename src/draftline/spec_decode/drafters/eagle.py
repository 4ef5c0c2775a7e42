"""Drafts with an EAGLE head (Li et al. 2024, 2025).

Row i joins the target's state at position i with token i + 1, and predicts token i + 2. Along a
path the head's own outputs stand in for the target's states. Those rows are never kept: once the
target has read the tokens, they are made again from its true states. So the head's cache is a
function of the text alone, whatever was drafted, cached or paused on the way.
"""

from collections.abc import Sequence

import numpy as np

from draftline.backends.heads.eagle import Eagle
from draftline.backends.model import COMMITTED, EagleModel, Output, SequenceInput, States
from draftline.spec_decode.drafters.network import NetworkDrafter, NetworkSession, Planned, widened
from draftline.spec_decode.protocol import DraftContext, Path


class EagleDrafter(NetworkDrafter):
    model: EagleModel

    def __init__(self, name: str, revision: str | None, model: EagleModel, head: Eagle) -> None:
        super().__init__(name, revision, model)
        self.hidden_layers, self.vocabulary = head.design.target_layers, head.vocabulary

    def start(self, context: DraftContext) -> "EagleSession":
        return EagleSession(self, context)


class EagleSession(NetworkSession):
    def __init__(self, drafter: EagleDrafter, context: DraftContext) -> None:
        super().__init__()
        self._drafter, self._model, self._context = drafter, drafter.model, context
        self._tokens, self._cache = list(context.prompt), drafter.model.new_cache()
        self._states: dict[Path, States] = {}

    @property
    def backlog(self) -> int:
        """The few rows that each step leaves are part of an ordinary call."""
        unread = 0 if self._rows else len(self._tokens) - 2 - self._cache.length
        return unread if unread > 8 else 0

    def commit(self, tokens: Sequence[int]) -> None:
        if self._rows:
            self._cache.keep(range(self._rows[()] + 1))
            self._rows, self._logits, self._states = {}, {}, {}
        self._tokens += tokens

    def _plan(self, paths: Sequence[Path]) -> Planned | None:
        if not self._rows:
            most, cache = self._model.info.prefill_chunk, self._cache
            while (unread := len(self._tokens) - 1 - cache.length) > most:
                self._model.step([self._true_rows(most, [])])
                cache.keep(range(most))
            self._rows[()] = unread - 1
            return self._true_rows(unread, [unread - 1]), [()]
        # A row needs its parent's output, so a pass takes one level.
        level = [it for it in self._missing(paths, 2**30) if it[:-1] in self._states]
        if not level:
            return None
        inputs = np.stack([self._states[it[:-1]] for it in level])
        tokens, parents = self._place(level, self._cache.pending)
        return SequenceInput(self._cache, tokens, parents, range(len(level)), inputs), level

    def _true_rows(self, count: int, wanted: list[int]) -> SequenceInput:
        first, of_layer = self._cache.length, self._context.hidden_states
        parts = [of_layer(it)[first : first + count] for it in self._drafter.hidden_layers]
        inputs = self._model.merge(np.concatenate(parts, axis=1))
        tokens = self._tokens[first + 1 : first + 1 + count]
        return SequenceInput(self._cache, tokens, range(COMMITTED, count - 1), wanted, inputs)

    def _run(self, batch: Sequence[SequenceInput]) -> list[Output]:
        return self._model.step(batch)

    def _hear(self, paths: Sequence[Path], output: Output) -> None:
        logits = widened(output.logits, self._drafter.vocabulary, self._context.vocab_size)
        self._logits.update(zip(paths, logits, strict=True))
        self._states.update(zip(paths, output.hidden[0], strict=True))
