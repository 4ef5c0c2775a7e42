"""Finds the drafts that might suit a target, with no download but of a draft that `auto` knows."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from draftline.backends.selection import Target
from draftline.checkpoint.protocol import Checkpoint
from draftline.checkpoint.registry import cached_checkpoints
from draftline.errors import DraftlineError
from draftline.models.heads.registry import read_head
from draftline.spec_decode.siblings import (
    UNIVERSAL_DRAFT,
    draft_models_for,
    share_vocabulary,
    shipped_head,
    sibling_of,
)

# The least that each could cost, as a share of a pass of the target in 16 bits.
_INT4_COPY, _SKIPPING = 0.28, 0.3


@dataclass(frozen=True)
class Entry:
    draft: str
    """As `--draft` takes it."""
    origin: str
    min_share: float = 0
    """Of the target's cost."""
    checkpoint: Checkpoint | None = None


def shortlist(target: Target) -> Iterator[Entry]:
    """Cheapest first."""
    yield Entry("lookup", "built in")
    yield Entry("learned", "built in")
    info, head = target.model.info, shipped_head(target.checkpoint)
    if head:
        yield Entry(head, "the model's own")
    if sibling := sibling_of(target.checkpoint.config, target.checkpoint.tokenizer):
        yield Entry(sibling, "sibling")
    if sibling != UNIVERSAL_DRAFT and UNIVERSAL_DRAFT in draft_models_for(target.checkpoint, info):
        yield Entry(UNIVERSAL_DRAFT, "universal")
    yield from sorted(_cached(target), key=lambda entry: entry.min_share)
    narrowness = 2 * info.parameters / info.pass_bytes
    if narrowness < 2.5 and not target.checkpoint.is_quantised:
        yield Entry("self:int4", "built in", _INT4_COPY * max(narrowness, 0.4))
    if info.supports_trees:
        yield Entry("skip", "built in", _SKIPPING)


def _cached(target: Target) -> Iterator[Entry]:
    """Heads that fit, and smaller models with the target's vocabulary."""
    own, info = target.checkpoint, target.model.info
    own_size = own.weight_bytes()
    for checkpoint in cached_checkpoints():
        with suppress(DraftlineError, OSError):  # most are other things altogether
            if checkpoint.location == own.location or checkpoint.is_pickled:
                continue
            if read_head(checkpoint, target.shape):
                yield Entry(checkpoint.name, "Hub cache", 0, checkpoint)
            elif (size := checkpoint.weight_bytes()) < own_size and share_vocabulary(
                own.tokenizer, checkpoint.tokenizer
            ):
                # In int4 it would be a quarter of what is stored.
                yield Entry(checkpoint.name, "Hub cache", size / 4 / info.pass_bytes, checkpoint)
