"""Drafts with an EAGLE head (Li et al. 2024, 2025).

Position i joins the target's hidden state there with token i + 1, and predicts token i + 2. Along
a path the head's own outputs stand in for the target's states. Those positions are never kept: once
the target has verified the tokens, they are computed again from its true states. So the head's
cache is a function of the text alone, whatever was drafted, cached or preempted on the way.
"""

from collections.abc import Sequence

import numpy as np

from draftline.backends.model import COMMITTED, EagleModel, Output, SequenceInput, States
from draftline.backends.selection import Target
from draftline.checkpoint.protocol import Checkpoint
from draftline.models.heads.eagle import Eagle
from draftline.spec_decode.drafters.network import (
    NetworkDrafter,
    NetworkSession,
    PendingPass,
    to_full_vocabulary,
)
from draftline.spec_decode.protocol import DraftContext, Path


class EagleDrafter(NetworkDrafter[EagleModel]):
    def __init__(self, checkpoint: Checkpoint, head: Eagle, target: Target) -> None:
        weights = target.selector.draft_weights
        model = target.backend.load_eagle(checkpoint.name, head, target.model, weights)
        super().__init__(checkpoint.name, checkpoint.revision, model)
        self.hidden_layers, self.vocabulary = head.spec.target_layers, head.vocabulary

    def start(self, context: DraftContext) -> "EagleSession":
        return EagleSession(self, context)


class EagleSession(NetworkSession):
    def __init__(self, drafter: EagleDrafter, context: DraftContext) -> None:
        super().__init__(drafter)
        self._drafter, self._model, self._context = drafter, drafter.model, context
        self._tokens, self._cache = list(context.prompt), drafter.model.new_cache()
        self._states: dict[Path, States] = {}

    @property
    def backlog(self) -> int:
        """The few tokens that each step leaves are part of an ordinary call."""
        uncomputed = 0 if self._slots else len(self._tokens) - 2 - self._cache.length
        return uncomputed if uncomputed > 8 else 0

    def observe(self, tokens: Sequence[int]) -> None:
        if self._slots:
            self._cache.keep(range(self._slots[()] + 1))
            self._slots, self._logits, self._states = {}, {}, {}
        self._tokens += tokens

    def next_pass(self, paths: Sequence[Path]) -> PendingPass | None:
        if not self._slots:
            chunk, cache = self._model.info.prefill_chunk, self._cache
            while (uncomputed := len(self._tokens) - 1 - cache.length) > chunk:
                self._model.forward([self._from_target(chunk, [])])
                cache.keep(range(chunk))
            self._slots[()] = uncomputed - 1
            return self._from_target(uncomputed, [uncomputed - 1]), [()]
        # A token needs its parent's output, so a pass takes one level of the tree.
        level = [path for path in self._uncomputed(paths, 2**30) if path[:-1] in self._states]
        if not level:
            return None
        states = np.stack([self._states[path[:-1]] for path in level])
        tokens, parents = self._assign_slots(level, self._cache.pending)
        return SequenceInput(self._cache, tokens, parents, range(len(level)), states), level

    def observe_output(self, paths: Sequence[Path], output: Output) -> None:
        size = self._context.vocab_size
        logits = to_full_vocabulary(output.logits, self._drafter.vocabulary, size)
        self._logits.update(zip(paths, logits, strict=True))
        self._states.update(zip(paths, output.hidden[0], strict=True))

    def _from_target(self, count: int, logits_indices: list[int]) -> SequenceInput:
        """The next `count` committed tokens, with the target's own hidden states."""
        first, of_layer = self._cache.length, self._context.hidden_states
        parts = [of_layer(layer)[first : first + count] for layer in self._drafter.hidden_layers]
        states = self._model.fuse(np.concatenate(parts, axis=1))
        tokens, parents = self._tokens[first + 1 : first + 1 + count], range(COMMITTED, count - 1)
        return SequenceInput(self._cache, tokens, parents, logits_indices, states)
