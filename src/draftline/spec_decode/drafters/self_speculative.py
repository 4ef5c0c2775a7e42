"""Drafts with part of the target: its first layers (Elhoushi et al. 2024), or all but some blocks.

It shares the target's weights, and attends to the target's own keys and values for the committed
text. Its tokens stay pending in that cache, and the engine drops them before the target's pass.
"""

from collections.abc import Callable, Sequence

from draftline.backends.model import COMMITTED, Cache, Model, SequenceInput
from draftline.backends.selection import Target
from draftline.errors import UsageError
from draftline.spec_decode.base import EngineContext
from draftline.spec_decode.drafters.network import NetworkDrafter, NetworkSession, PendingPass
from draftline.spec_decode.drafters.skip_search import blocks_to_skip
from draftline.spec_decode.protocol import Path


class SelfSpeculativeDrafter(NetworkDrafter[Model]):
    max_backlog = 0

    def start(self, context: EngineContext) -> "SelfSpeculativeSession":
        return SelfSpeculativeSession(self, context.target_cache, context.prompt[-1])

    def for_replay(self, wrap: Callable[[Model], Model]) -> "SelfSpeculativeDrafter":
        return SelfSpeculativeDrafter(self.name, None, wrap(self.model))


def load_skip(name: str, target: Target) -> SelfSpeculativeDrafter:
    blocks = blocks_to_skip(target.checkpoint.name, target.model, target.checkpoint.tokenizer)
    return SelfSpeculativeDrafter(name, None, target.model.without(blocks))


def load_early_exit(name: str, target: Target) -> SelfSpeculativeDrafter:
    count, layers = name.removeprefix("exit:"), target.model.info.layers
    if not count.isdecimal() or not 0 < int(count) < layers:
        raise UsageError(
            f"{target.checkpoint.name} has {layers} layers, so the draft {name} is not possible; "
            f"give exit:N with N from 1 to {layers - 1}"
        )
    first_layers = target.model.without(range(2 * int(count), 2 * layers))
    return SelfSpeculativeDrafter(name, None, first_layers)


class SelfSpeculativeSession(NetworkSession):
    def __init__(self, drafter: SelfSpeculativeDrafter, cache: Cache, last_token: int) -> None:
        super().__init__(drafter)
        self._info, self._cache, self._last_token = drafter.model.info, cache, last_token

    def observe(self, tokens: Sequence[int]) -> None:
        self._slots, self._logits, self._last_token = {}, {}, tokens[-1]

    def next_pass(self, paths: Sequence[Path]) -> PendingPass | None:
        first, root = self._cache.pending, list[Path]() if self._slots else [()]
        self._slots.setdefault((), first)
        new = self._uncomputed(paths, self._info.context_length - self._cache.length - 1)
        tokens, parents = self._assign_slots(new, first + len(root))
        if root:
            tokens, parents = [self._last_token, *tokens], [COMMITTED, *parents]
        seq = SequenceInput(self._cache, tokens, parents, range(len(tokens)))
        return (seq, root + new) if tokens else None
