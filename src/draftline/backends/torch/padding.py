"""Lays out the tokens of several sequences as the padded arrays that one pass takes."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from draftline.backends.model import COMMITTED, Output, SequenceInput
from draftline.backends.torch.network import AttentionSpan
from draftline.backends.torch.slots import SPARE, SlotCache

Table = TypeVar("Table")

MAX_SHORT_TOKENS = 64
"""A longer pass is a prefill chunk. It has enough arithmetic to hide its kernels' launches."""

_MIN_CONTEXT = 512
_TOKEN_STEP = 128  # past this, a power of two could double the arithmetic of a prefill chunk


class Shape(NamedTuple):
    batch: int
    tokens: int
    context: int

    def bucket(self) -> "Shape":
        """The next of a few shapes. A CUDA graph is captured for each shape, and cuDNN plans its
        attention for each."""
        sizes = self._replace(context=max(self.context, _MIN_CONTEXT))
        batch, tokens, context = (1 << (size - 1).bit_length() for size in sizes)
        return Shape(batch, min(tokens, -(-self.tokens // _TOKEN_STEP) * _TOKEN_STEP), context)


class Padded(NamedTuple, Generic[Table]):
    inputs: Table  # [tokens, positions or slots; batch; tokens]
    reads: Table  # [batch, context] slots
    visible: Table  # [span, batch, 1, tokens, context]


def run_in_groups(
    batch: Sequence[SequenceInput], run: Callable[[list[SequenceInput]], list[Output]]
) -> list[Output]:
    """Each layer copies a group's keys and values, padded to the longest. So sequences run together
    only while that is at most twice what they hold. A prefill chunk runs alone."""
    contexts = [max(seq.cache.length + len(seq.tokens), _MIN_CONTEXT) for seq in batch]
    chunks = [index for index, seq in enumerate(batch) if len(seq.tokens) > MAX_SHORT_TOKENS]
    groups: list[list[int]] = []
    for index in sorted(set(range(len(batch))) - set(chunks), key=lambda index: -contexts[index]):
        held = [contexts[member] for member in (*groups[-1], index)] if groups else []
        if not held or len(held) * held[0] > 2 * sum(held):
            groups.append([])
        groups[-1].append(index)
    outputs: dict[int, Output] = {}
    for group in (*groups, *([index] for index in chunks)):
        outputs |= zip(group, run([batch[index] for index in group]), strict=True)
    return [outputs[index] for index in range(len(batch))]


def append(batch: Sequence[SequenceInput]) -> Shape:
    """Adds the tokens to their caches. Returns the least shape that holds them."""
    caches = [cast(SlotCache, seq.cache) for seq in batch]
    for cache, seq in zip(caches, batch, strict=True):
        cache.append(seq.parents)
    longest = max(len(seq.tokens) for seq in batch)
    return Shape(len(batch), longest, max(len(cache.slots) for cache in caches))


def pad(
    batch: Sequence[SequenceInput], shape: Shape, spans: Sequence[AttentionSpan]
) -> Padded[NDArray[np.generic]]:
    """Each sequence's tokens are the last of its cache's pending tokens."""
    inputs = np.zeros((3, shape.batch, shape.tokens), np.int64)
    inputs[2] = SPARE
    reads = np.full((shape.batch, shape.context), SPARE, np.int64)
    visible = np.zeros((len(spans), shape.batch, 1, shape.tokens, shape.context), bool)
    for index, seq in enumerate(batch):
        cache, tokens = cast(SlotCache, seq.cache), seq.tokens
        count, context = len(tokens), len(cache.slots)
        positions, ancestors = _trace(cache)
        inputs[:, index, :count] = tokens, positions[-count:], cache.slots[-count:]
        # A masked value is still multiplied by zero, so padding reads nobody else's NaN.
        reads[index, :context], reads[index, context:] = cache.slots, cache.slots[0]
        own = visible[:, index, 0, :count, :context]
        own[..., : cache.length], own[..., cache.length :] = True, ancestors[-count:]
        for mask, span in zip(own, spans, strict=True):
            if span.window:
                mask &= positions >= _first_seen(positions[-count:, None], span)
    return Padded(inputs, reads, visible)


def _trace(cache: SlotCache) -> tuple[NDArray[np.int64], NDArray[np.bool]]:
    """The position of every token, and for each pending token, itself and its pending ancestors."""
    ancestors = np.eye(cache.pending, dtype=bool)
    for node, parent in enumerate(cache.parents):
        if parent != COMMITTED:
            ancestors[node] |= ancestors[parent]
    pending = cache.length - 1 + ancestors.sum(axis=1)
    return np.concatenate([np.arange(cache.length), pending]), ancestors


def _first_seen(positions: NDArray[np.int64], span: AttentionSpan) -> NDArray[np.int64]:
    if span.layer_type == "chunked_attention":
        return positions // span.window * span.window
    return positions - span.window + 1
