"""Drafts what the target said after the same few tokens before, in this answer or an earlier one.

It learns from every row of a pass, so rejected branches teach it too. Token Recycling (Luo et al.
2024) does that for contexts of one token. The table is in `csrc/step/next_token_table.h`.
"""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from draftline._loops import NextTokenTable, TableReader
from draftline.backends.model import Model
from draftline.checkpoint.protocol import Checkpoint
from draftline.sampling.logits import Array, draft_rows
from draftline.spec_decode.base import BaseDrafter, BaseSession, Nodes, SessionContext
from draftline.spec_decode.drafters.memory_file import MemoryFile, read_memory

CAPACITY = 1 << 18
"""The observations that the table holds."""
MAX_BYTES = 36 << 20


class LearnedDrafter(BaseDrafter):
    name = "learned"

    def __init__(self) -> None:
        self.table = NextTokenTable(CAPACITY)
        self.file: MemoryFile | None = None

    @classmethod
    def from_file(cls, path: Path, target: Checkpoint, *, saves: bool) -> "LearnedDrafter":
        drafter = cls()
        if saves:
            drafter.file = MemoryFile(path, target, drafter.table)
        else:
            drafter.table.add(read_memory(path, target))
        return drafter

    def start(self, context: SessionContext) -> "LearnedSession":
        return LearnedSession(self, context)

    def clear_cache(self) -> None:
        self.table.hide_own_answers()

    def for_replay(self, wrap: Callable[[Model], Model]) -> "LearnedDrafter":
        """Returns a copy, so that one replay does not teach the next."""
        copy = LearnedDrafter()
        copy.table.add(self.table.since(0))
        return copy


class LearnedSession(BaseSession):
    def __init__(self, drafter: LearnedDrafter, context: SessionContext) -> None:
        super().__init__(context)
        self._drafter, self._table = drafter, drafter.table
        salt = context.cache_salt.encode(errors="surrogatepass")
        self._reader = TableReader(_hash(salt), _hash(np.array(context.prompt, "<i4").tobytes()))
        self._reader.extend(context.prompt)

    def propose(self, nodes: Nodes) -> None:
        self._table.propose(self._reader, self._tree, self._source, nodes)

    def observe(self, tokens: Sequence[int], logits: Array | None) -> None:
        if logits is not None:
            self._table.learn(self._reader, self._tree, draft_rows(logits))
        self._reader.extend(tokens)

    def close(self) -> None:
        if self._drafter.file:
            self._drafter.file.save_if_due()


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")
