"""Keeps the caches of prompts on disk, a page in each file.

A file's name is a hash of the model, the salt and every token up to its page's end, so prompts that
begin alike share files. It holds the page as it lies in memory, any hidden states, and a CRC-32.
A model with windows or recurrent layers also has a file for each snapshot, at a page's end. That
one begins with the number of tokens that its matrices have yet to take in.
"""

import hashlib
import os
import re
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from draftline.backends.cache.computed import Computed
from draftline.backends.cache.hashed_text import PAGE_TOKENS, HashedText
from draftline.backends.native import _kernels
from draftline.backends.native.cache_files import (
    CHECKSUM_BYTES,
    Record,
    build_id,
    checksum,
    evict,
    read_record,
    touch,
)
from draftline.backends.native.model import NativeModel
from draftline.checkpoint.identity import read_into
from draftline.errors import DraftlineError
from draftline.logger import log
from draftline.storage import make_private, replacing, writing

FORMAT_VERSION = 2
FEWEST_PAGES = 4
"""A shorter prompt is not worth storing."""

_MAX_QUEUED_WRITES = 8
_LISTINGS = 64  # of the folder, in the time that it takes to write as much as it may hold
_OWN_FILE = re.compile(r"\.?v\d+-[0-9a-f]{40}\.(page|state)(\.[\w-]+\.partial)?")


class _Owner(NamedTuple):
    model: NativeModel
    identity: bytes


class NativePrefixStore:
    def __init__(self, instruction_set: str, folder: Path, limit: int) -> None:
        self._instruction_set, self._folder, self._limit = instruction_set, folder, limit
        self._owners: dict[object, _Owner] = {}
        self._writer = ThreadPoolExecutor(1, "draftline-prefixes")
        self._writes: deque[Future[None]] = deque()
        self._room = 0  # the bytes that may be written before the folder is listed again
        with writing(folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            evict(_own_files(folder), limit)
        _protect(folder)

    def add(
        self, owner: object, models: Sequence[NativeModel], hidden_layers: Sequence[int]
    ) -> None:
        facts: list[object] = [build_id(), self._instruction_set, [*hidden_layers]]
        for layout in (model.layout for model in models):
            facts += layout.spec, layout.head, [segment.format for segment in layout.segments()]
            facts += ((name, tensor.identity()) for name, tensor in layout.tensors.items())
        self._owners[owner] = _Owner(models[0], hashlib.sha256(repr(facts).encode()).digest())

    def restore(
        self, owner: object, text: HashedText, limit: int, state: Computed
    ) -> tuple[Computed, int]:
        if owner not in self._owners:
            return state, 0
        model, paths = self._owners[owner].model, self._paths(owner, text, limit, state)
        stored = next((at for at, path in enumerate(paths) if not os.path.exists(path)), len(paths))
        del paths[stored:]
        while model.info.needs_snapshots and paths and not os.path.exists(_snapshot_of(paths[-1])):
            paths.pop()
        if len(paths) * PAGE_TOKENS >= state.length + FEWEST_PAGES * PAGE_TOKENS:
            state = max(state, _read(model, paths, state), key=lambda each: each.length)
        return state, stored * PAGE_TOKENS

    def save(self, owner: object, text: HashedText, limit: int, state: Computed) -> None:
        if owner not in self._owners:
            return
        paths = self._paths(owner, text, limit, state)[: state.cache.length // PAGE_TOKENS]
        length = len(paths) * PAGE_TOKENS + state.lookahead
        if len(paths) >= FEWEST_PAGES and state.restorable(length):
            while self._writes and (
                self._writes[0].done() or len(self._writes) >= _MAX_QUEUED_WRITES
            ):
                self.finish_one_write()
            # The writer pops the state, so that its memory is free by the time its future is done.
            held = [state.fork(length)]
            has_snapshot = self._owners[owner].model.info.needs_snapshots
            self._writes.append(
                self._writer.submit(lambda: self._write(_files(paths, held.pop(), has_snapshot)))
            )

    def finish_one_write(self) -> bool:
        if not self._writes:
            return False
        self._writes.popleft().exception()
        return True

    def _paths(self, owner: object, text: HashedText, limit: int, state: Computed) -> list[Path]:
        """A head's page depends on the token after it, and so is named for the next page."""
        hashes = text.page_hashes[bool(state.lookahead) : limit // PAGE_TOKENS]
        names = (hashlib.sha256(self._owners[owner].identity + page).hexdigest() for page in hashes)
        return [self._folder / f"v{FORMAT_VERSION}-{name[:40]}.page" for name in names]

    def _write(self, files: dict[Path, Record]) -> None:
        sizes = {path: sum(map(len, parts)) + CHECKSUM_BYTES for path, parts in files.items()}
        total = sum(sizes.values())
        while total > self._limit:
            total -= sizes.popitem()[1]
        try:
            with writing(self._folder):
                missing = [path for path in sizes if not touch(path)]
                self._make_room(sum(map(sizes.__getitem__, missing)), self._limit - total)
            for path in missing:
                with replacing(path) as partial, partial.open("wb") as file:
                    file.writelines(
                        [*(part.data for part in files[path]), checksum(files[path], path)]
                    )
            now = time.time_ns()
            for place, path in enumerate(sizes):  # a prefix then loses its end before its beginning
                touch(path, now - 1000 * place)
        except DraftlineError as error:
            log.warning("a prefix is not kept on disk: %s", error)

    def _make_room(self, nbytes: int, most_to_spare: int) -> None:
        """Removes the files that were used longest ago, and never one that is not of this kind.
        Other processes may write to the folder too, so a count of its bytes would not do."""
        if nbytes > self._room:
            self._room = nbytes + min(self._limit // _LISTINGS, most_to_spare)
            evict(_own_files(self._folder), self._limit - self._room)
        self._room -= nbytes


def _files(paths: Sequence[Path], state: Computed, has_snapshot: bool) -> dict[Path, Record]:
    """The buffers of a state that has a page for each of `paths`, by the file that they are in."""
    cache, hidden = cast(_kernels.KvCache, state.cache), state.hidden_states.pages
    buffers, files = cache.buffers(), dict[Path, Record]()
    for number, (path, page) in enumerate(zip(paths, buffers, strict=False)):
        files[path] = [page, hidden[number].view(np.uint8).ravel()] if hidden else [page]
    if has_snapshot:
        backlog = np.array([cache.backlog], "<u4").view(np.uint8)
        files[_snapshot_of(paths[-1])] = [backlog, *buffers[len(paths) :]]
    return files


def _read(model: NativeModel, paths: Sequence[Path], like: Computed) -> Computed:
    """Returns as much as is whole. Of a snapshot, that is all or nothing."""
    cache, backlog = model.network.new_cache(), np.zeros(1, "<u4")
    state = replace(like, cache=cache, hidden_states=like.hidden_states.fork(0))
    if has_snapshot := model.info.needs_snapshots:
        with suppress(OSError):
            read_into(backlog.view(np.uint8), _snapshot_of(paths[-1]), 0)
    cache.allocate(len(paths) * PAGE_TOKENS, min(int(backlog[0]), model.info.prefill_chunk))
    state.hidden_states.allocate(cache.length)
    files = _files(paths, state, has_snapshot)
    with ThreadPoolExecutor(4) as readers:
        whole = [*readers.map(_read_file, files, files.values())]
    if all(whole):
        return state
    return state.fork(0 if has_snapshot else whole.index(False) * PAGE_TOKENS)


def _own_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if _OWN_FILE.fullmatch(path.name)]


def _protect(folder: Path) -> None:
    """A folder that holds other files too, such as /tmp, keeps its own mode."""
    with suppress(OSError):  # it may be another user's
        own = _own_files(folder)
        if len(own) == len(os.listdir(folder)):
            make_private(folder)
        for path in own:
            make_private(path)


def _snapshot_of(page: Path) -> Path:
    return page.with_suffix(".state")


def _read_file(path: Path, record: Record) -> bool:
    """Fills `record`, or drops a file that is damaged."""
    if read_record(record, path):
        return True
    with suppress(OSError):
        path.unlink()
        log.warning("%s was damaged, and is dropped", path)
    return False
