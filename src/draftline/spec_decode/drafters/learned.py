"""Drafts what the target said after the same few tokens before, in this answer or an earlier one.

It learns from every row of a pass, so rejected branches teach it too. Token Recycling (Luo et al.
2024) does that for contexts of one token.
"""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path as FilePath

import numpy as np

from draftline.backends.model import Model
from draftline.checkpoint.protocol import Checkpoint
from draftline.sampling.arrays import Array, top_probabilities
from draftline.spec_decode.base import BaseDrafter, BaseSession
from draftline.spec_decode.drafters.memory_file import MemoryFile, read_memory
from draftline.spec_decode.drafters.next_token_table import (
    CONTEXT,
    OBSERVATION,
    WIDTH,
    NextTokenTable,
    Text,
)
from draftline.spec_decode.protocol import DraftContext, Path, Pick


class LearnedDrafter(BaseDrafter):
    name = "learned"
    learns = True

    def __init__(self) -> None:
        self.table = NextTokenTable()
        self.file: MemoryFile | None = None

    @classmethod
    def from_file(cls, path: FilePath, target: Checkpoint, *, saves: bool) -> "LearnedDrafter":
        drafter = cls()
        if saves:
            drafter.file = MemoryFile(path, target, drafter.table)
        else:
            drafter.table.add(read_memory(path, target))
        return drafter

    def start(self, context: DraftContext) -> "LearnedSession":
        return LearnedSession(self, context)

    def clear_cache(self) -> None:
        self.table.hide_own_answers()

    def for_replay(self, wrap: Callable[[Model], Model]) -> "LearnedDrafter":
        """A copy, so that one replay does not teach the next."""
        copy = LearnedDrafter()
        copy.table.add(self.table.since(0))
        return copy


class LearnedSession(BaseSession):
    def __init__(self, drafter: LearnedDrafter, context: DraftContext) -> None:
        self._drafter, self._table = drafter, drafter.table
        self._text = Text(
            salt=_hash(context.cache_salt.encode(errors="surrogatepass")),
            prompt=_hash(np.array(context.prompt, "<i4").tobytes()),
            tokens=set(),
        )
        self._context: Path = (-1,) * CONTEXT
        self.observe(context.prompt)

    def propose(self, paths: Sequence[Path]) -> list[list[Pick]]:
        return self._table.predict(list(map(self._after, paths)), self._text)

    def observe_logits(self, paths: Sequence[Path], logits: Array) -> None:
        rows, (salt, prompt, _) = [], self._text
        for path, best in zip(paths, top_probabilities(logits, 1, WIDTH), strict=True):
            if best:
                tokens, probabilities = zip(*best, *[(0, 0)] * (WIDTH - len(best)), strict=True)
                rows.append((salt, prompt, self._after(path), tokens, probabilities))
        self._table.add(np.array(rows, OBSERVATION))

    def observe(self, tokens: Sequence[int]) -> None:
        self._context = self._after(tokens)
        self._text.tokens.update(tokens)

    def close(self) -> None:
        if self._drafter.file:
            self._drafter.file.save_if_due()

    def _after(self, tokens: Sequence[int]) -> Path:
        return (*reversed(tokens[-CONTEXT:]), *self._context)[:CONTEXT]


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")
