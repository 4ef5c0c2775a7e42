"""Drafts with part of the target: its first layers (Elhoushi et al. 2024), or all but some blocks.

It shares the target's weights, and attends to the target's own keys and values for the committed
text. Its tokens stay pending in that cache. After an early exit, verification resumes them from the
next layer. Otherwise the engine drops them before the target's pass.
"""

from collections.abc import Callable, Sequence
from copy import copy

from draftline.backends.model import COMMITTED, Model, Output, SequenceInput
from draftline.backends.selection import Target
from draftline.errors import UsageError
from draftline.spec_decode.base import EarlyStates, EngineContext
from draftline.spec_decode.drafters.network import NetworkDrafter, NetworkSession, PendingPass
from draftline.spec_decode.drafters.skip_search import blocks_to_skip
from draftline.spec_decode.protocol import Path


class SelfSpeculativeDrafter(NetworkDrafter[Model]):
    max_backlog = 0
    exit_layer = 0
    """If not 0, it runs the layers before this one, and keeps the states that they give."""
    with_logits = True

    def start(self, context: EngineContext) -> "SelfSpeculativeSession":
        return SelfSpeculativeSession(self, context)

    def for_replay(self, wrap: Callable[[Model], Model]) -> "SelfSpeculativeDrafter":
        drafter = copy(self)
        drafter.model = wrap(self.model)
        return drafter

    def _forward(self, batch: Sequence[SequenceInput]) -> list[Output]:
        return self.model.forward(batch, [self.exit_layer] if self.exit_layer else ())


def load_skip(name: str, target: Target) -> SelfSpeculativeDrafter:
    blocks = blocks_to_skip(target.checkpoint.name, target.model, target.checkpoint.tokenizer)
    return SelfSpeculativeDrafter(
        name, None, target.model.without(blocks), target.checkpoint.tokenizer
    )


def load_early_exit(name: str, target: Target) -> SelfSpeculativeDrafter:
    count, layers = name.removeprefix("exit:"), target.model.info.layers
    if not count.isdecimal() or not 0 < int(count) < layers:
        raise UsageError(
            f"{target.checkpoint.name} has {layers} layers, so the draft {name} is not possible; "
            f"give exit:N with N from 1 to {layers - 1}"
        )
    return first_layers(name, target, int(count), with_logits=True)


def first_layers(
    name: str, target: Target, count: int, *, with_logits: bool
) -> SelfSpeculativeDrafter:
    model = target.model.without(range(2 * count, 2 * target.model.info.layers))
    drafter = SelfSpeculativeDrafter(
        name, None, model, target.checkpoint.tokenizer if with_logits else None
    )
    drafter.with_logits = with_logits
    if model.info.supports_resumption or not with_logits:  # else nothing would read its states
        drafter.exit_layer = count
    return drafter


class SelfSpeculativeSession(NetworkSession):
    def __init__(self, drafter: SelfSpeculativeDrafter, context: EngineContext) -> None:
        super().__init__(drafter, context.prompt)
        self._drafter, self._info = drafter, drafter.model.info
        self._cache, self._last_token = context.target_cache, context.prompt[-1]

    @property
    def early_states(self) -> EarlyStates | None:
        return (
            EarlyStates(self._drafter.exit_layer, self._slots, self.states) if self.states else None
        )

    def observe(self, tokens: Sequence[int]) -> None:
        super().observe(tokens)
        self._last_token = tokens[-1]

    def next_pass(self, paths: Sequence[Path]) -> PendingPass | None:
        first, root = self._cache.pending, list[Path]() if self._slots else [()]
        self._slots.setdefault((), first)
        new = self._uncomputed(paths, self._info.context_length - self._cache.length - 1)
        tokens, parents = self._assign_slots(new, first + len(root))
        if root:
            tokens, parents = [self._last_token, *tokens], [COMMITTED, *parents]
        seq = SequenceInput(
            self._cache, tokens, parents, range(len(tokens) * self._drafter.with_logits)
        )
        return (seq, root + new) if tokens else None
