"""Drafts with Gemma 4's assistant.

Each token is joined with the state before it: the target's for the newest token, and then the
assistant's own. All of them attend to the target's cache from the newest token's position, and
none to another, so there is nothing to cache or to prefill.
"""

from collections.abc import Callable, Sequence
from copy import copy

import numpy as np

from draftline.backends.model import COMMITTED, Model, SequenceInput
from draftline.models.heads.target import FINAL
from draftline.spec_decode.base import EngineContext
from draftline.spec_decode.drafters.head import HeadDrafter
from draftline.spec_decode.drafters.network import NetworkSession, PendingPass
from draftline.spec_decode.protocol import Path


class AssistantDrafter(HeadDrafter):
    max_backlog = 0

    def start(self, context: EngineContext) -> "AssistantSession":
        return AssistantSession(self, context)

    def for_replay(self, wrap: Callable[[Model], Model]) -> "AssistantDrafter":
        drafter = copy(self)
        drafter.model = wrap(self.model)  # type: ignore[arg-type]
        return drafter


class AssistantSession(NetworkSession):
    def __init__(self, drafter: AssistantDrafter, context: EngineContext) -> None:
        super().__init__(drafter, context.prompt)
        self._context, self._last_token = context, context.prompt[-1]

    def observe(self, tokens: Sequence[int]) -> None:
        super().observe(tokens)
        self._last_token = tokens[-1]

    def next_pass(self, paths: Sequence[Path]) -> PendingPass | None:
        if not self._slots:
            level, tokens = [Path()], [self._last_token]
            states = self._context.hidden_states(FINAL)[-1:]
        elif level := self._next_level(paths):
            tokens = [path[-1] for path in level]
            states = np.stack([self.states[path[:-1]] for path in level])
        else:
            return None
        self._slots |= dict.fromkeys(level, COMMITTED)
        cache, parents = self._context.target_cache, [COMMITTED] * len(level)
        return SequenceInput(cache, tokens, parents, range(len(level)), states), level
