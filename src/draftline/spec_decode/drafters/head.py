"""What the drafters that run a head on the target's hidden states have in common.

A head's cache is made from the target's true states alone. So it is a function of the text,
whatever was drafted, cached or preempted on the way, and later requests can share it.
"""

from collections.abc import Sequence

import numpy as np

from draftline.backends.cache.computed import Computed
from draftline.backends.cache.hashed_text import HashedText
from draftline.backends.model import (
    COMMITTED,
    HeadModel,
    SequenceInput,
    States,
)
from draftline.backends.selection import Target
from draftline.models.heads.mtp import TransformersMtp
from draftline.models.heads.spec import DecoderHead
from draftline.models.heads.target import FINAL
from draftline.sampling.logits import Array
from draftline.spec_decode.base import SessionContext
from draftline.spec_decode.drafters.network import NetworkDrafter, NetworkSession

_USUAL_BACKLOG = 16  # the few tokens that each step leaves are part of an ordinary call


class HeadDrafter(NetworkDrafter[HeadModel]):
    def __init__(
        self, name: str, revision: str | None, head: DecoderHead | TransformersMtp, target: Target
    ) -> None:
        model = target.backend.load_head(name, head, target.model, target.selector.head_weights)
        has_own_vocabulary = isinstance(head, DecoderHead) and head.vocabulary is not None
        super().__init__(
            name, revision, model, None if has_own_vocabulary else target.checkpoint.tokenizer
        )
        self.hidden_layers = head.spec.target_layers if isinstance(head, DecoderHead) else (FINAL,)
        self.stored_model = model if self.max_backlog else None


class HeadSession(NetworkSession):
    _token_offset = 0
    """Position i of its cache joins the target's state there with token i + this."""
    _keeps_root = True
    """Whether the root's position is made from a true state, as those before it are."""

    def __init__(self, drafter: HeadDrafter, context: SessionContext) -> None:
        super().__init__(drafter, context)
        self._drafter, self._model, self._context = drafter, drafter.model, context
        self._tokens = list(context.prompt)
        self._text = HashedText(context.cache_salt, self._tokens)
        empty = Computed(drafter.model.new_cache(), lookahead=1)
        self._computed, _ = context.prefixes.restore(drafter, context.requester, self._text, empty)
        self._cache = self._computed.cache

    @property
    def backlog(self) -> int:
        if self._uncached <= _USUAL_BACKLOG or self._tree.is_placed(self._source):
            return 0
        return self._uncached

    def observe(self, tokens: Sequence[int], logits: Array | None) -> None:
        for root in self._tree.slots_along(self._source, ()):
            self._cache.keep(range(root + self._keeps_root))
        self.subset.observe(tokens)
        self._tokens += tokens

    def close(self) -> None:
        self._cache.truncate(self._cache.length)
        context, text, computed = self._context, self._text, self._computed
        context.prefixes.put(self._drafter, context.requester, text, len(context.prompt), computed)
        if context.prefixes.store:
            context.prefixes.store.save(self._drafter, text, len(context.prompt), computed)

    @property
    def _uncached(self) -> int:
        """Positions whose states the target has given, and that its cache lacks."""
        return len(self._tokens) - 1 - self._cache.length

    def _prefill(self) -> tuple[list[int], States]:
        """Commits all but the last chunk of them, and returns that chunk's tokens and states."""
        if self._cache.pending:  # the last step committed nothing
            self._cache.keep([])
        while self._uncached > (chunk := self._model.info.prefill_chunk):
            tokens, features = self._next_positions(chunk)
            parents = range(COMMITTED, chunk - 1)
            self._model.forward([SequenceInput(self._cache, tokens, parents, (), features, True)])
            self._cache.keep(range(chunk))
        return self._next_positions(self._uncached)

    def _input(
        self,
        tokens: Sequence[int],
        parents: Sequence[int],
        rows: Sequence[int],
        states: States,
        *,
        from_target: bool,
    ) -> SequenceInput:
        bands = self.subset.bands
        return SequenceInput(self._cache, tokens, parents, rows, states, from_target, bands)

    def _next_positions(self, count: int) -> tuple[list[int], States]:
        """Returns the tokens of the next positions, and the target's states there."""
        first, rows = self._cache.length, self._context.hidden_states
        parts = [rows(layer, first, first + count) for layer in self._drafter.hidden_layers]
        first += self._token_offset
        return self._tokens[first : first + count], np.concatenate(parts, axis=1)
