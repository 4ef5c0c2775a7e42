"""Drafts with part of the target: its first layers (Elhoushi et al. 2024), or all but some blocks.

It shares the target's weights, and attends to the target's own keys and values for the committed
text. Its tokens stay pending in that cache. The engine drops them before the target's pass.
"""

from collections.abc import Sequence

from draftline.backends.model import COMMITTED, Model, Output, SequenceInput
from draftline.backends.selection import Target
from draftline.errors import UsageError
from draftline.spec_decode.base import Nodes, SessionContext
from draftline.spec_decode.drafters.network import NetworkDrafter, NetworkSession, PendingPass
from draftline.spec_decode.drafters.skip_search import blocks_to_skip


class SelfSpeculativeDrafter(NetworkDrafter[Model]):
    max_backlog = 0
    exit_layer = 0
    """If not 0, it gives the states at the input of this layer in place of logits."""

    def start(self, context: SessionContext) -> "SelfSpeculativeSession":
        return SelfSpeculativeSession(self, context)

    def _forward(self, batch: Sequence[SequenceInput]) -> list[Output]:
        return self.model.forward(batch, [self.exit_layer] if self.exit_layer else ())


def load_skip(name: str, target: Target) -> SelfSpeculativeDrafter:
    blocks = blocks_to_skip(target.checkpoint.name, target.model, target.checkpoint.tokenizer)
    model = target.model.without(blocks)
    return SelfSpeculativeDrafter(name, None, model, target.checkpoint.tokenizer)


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
    drafter.exit_layer = 0 if with_logits else count
    return drafter


class SelfSpeculativeSession(NetworkSession):
    def __init__(self, drafter: SelfSpeculativeDrafter, context: SessionContext) -> None:
        super().__init__(drafter, context)
        self._cache, self._has_logits = context.target_cache, not drafter.exit_layer

    def next_pass(self, nodes: Nodes) -> PendingPass | None:
        cache, bands = self._cache, self.subset.bands
        nodes, tokens, parents = self._tree.place(self._source, nodes, cache.pending, COMMITTED)
        rows = range(len(tokens) * self._has_logits)
        return (SequenceInput(cache, tokens, parents, rows, bands=bands), nodes) if nodes else None
