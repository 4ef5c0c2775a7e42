"""Keeps the caches of prompts on disk, a page in each file.

A file's name is a hash of the model, the salt and every token up to its page's end, so prompts that
begin alike share files. It holds the page as it lies in memory, and then a CRC-32. A recurrent
model also has a file for its state, at some pages' ends. That one begins with the number of tokens
that its matrices have yet to take in.
"""

import hashlib
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import cast

import numpy as np

from draftline.backends.model import Cache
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
from draftline.checkpoint.tensors import read_into
from draftline.errors import DraftlineError
from draftline.logger import log
from draftline.storage import replacing, writing

FORMAT_VERSION = 1
FEWEST_PAGES = 4
"""A shorter prompt is not worth storing."""

_PAGE = _kernels.PAGE_SLOTS
_OWN_FILE = re.compile(r"\.?v\d+-[0-9a-f]{40}\.(page|state)(\.[\w-]+\.partial)?")


class NativePrefixStore:
    def __init__(self, model: NativeModel, instruction_set: str, folder: Path, limit: int) -> None:
        self._model, self._folder, self._limit = model, folder, limit
        layout = model.layout
        weights = [(name, tensor.identity()) for name, tensor in layout.tensors.items()]
        formats = [segment.format for segment in layout.segments()]
        self._identity = repr((build_id(), instruction_set, layout.spec, weights, formats)).encode()
        self._identity = hashlib.sha256(self._identity).digest()
        self._writer = ThreadPoolExecutor(1, "draftline-prefixes")
        with writing(folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._make_room(0)
        _make_private(folder)

    def restore(self, salt: str, text: Sequence[int], cache: Cache) -> tuple[Cache, int]:
        paths = self._paths(salt, text)
        stored = next((at for at, path in enumerate(paths) if not os.path.exists(path)), len(paths))
        pages = stored
        while (
            self._model.info.state_bytes
            and pages
            and not os.path.exists(_state_of(paths[pages - 1]))
        ):
            pages -= 1
        if pages * _PAGE >= cache.length + FEWEST_PAGES * _PAGE:
            read = self._read(paths[:pages])
            cache = read if read.length > cache.length else cache
        return cache, stored * _PAGE

    def save(self, salt: str, text: Sequence[int], cache: Cache) -> None:
        pages = min(len(text), cache.length) // _PAGE
        if pages >= FEWEST_PAGES:
            own = cast(_kernels.KvCache, cache.fork(pages * _PAGE))
            self._writer.submit(self._write, self._paths(salt, text[: own.length]), own)

    def _paths(self, salt: str, text: Sequence[int]) -> list[Path]:
        digest, paths = hashlib.sha256(self._identity + repr(salt).encode()), []
        for page in np.array(text[: len(text) // _PAGE * _PAGE], "<i4").reshape(-1, _PAGE):
            digest.update(page.tobytes())
            paths.append(self._folder / f"v{FORMAT_VERSION}-{digest.hexdigest()[:40]}.page")
        return paths

    def _read(self, paths: Sequence[Path]) -> Cache:
        """As much as is whole."""
        cache, backlog = cast(_kernels.KvCache, self._model.new_cache()), np.zeros(1, "<u4")
        state = _state_of(paths[-1]) if self._model.info.state_bytes else None
        if state:
            with suppress(OSError):
                read_into(backlog.view(np.uint8), state, 0)
        cache.allocate(len(paths) * _PAGE, min(int(backlog[0]), self._model.info.prefill_chunk))
        buffers = cache.buffers()
        with ThreadPoolExecutor(4) as readers:
            whole = [*readers.map(_read_file, paths, ([page] for page in buffers))]
        if state:
            is_whole = _read_file(state, [backlog.view(np.uint8), *buffers[len(paths) :]])
            return cache if is_whole and all(whole) else self._model.new_cache()
        del buffers
        cache.truncate([*whole, False].index(False) * _PAGE)
        return cache

    def _write(self, paths: Sequence[Path], cache: _kernels.KvCache) -> None:
        buffers = cache.buffers()
        files = {path: [page] for path, page in zip(paths, buffers, strict=False)}
        if self._model.info.state_bytes and paths:
            backlog = np.array([cache.backlog], "<u4").view(np.uint8)
            files[_state_of(paths[-1])] = [backlog, *buffers[len(paths) :]]
        sizes = {path: sum(map(len, parts)) + CHECKSUM_BYTES for path, parts in files.items()}
        while sum(sizes.values()) > self._limit:
            sizes.popitem()
        try:
            with writing(self._folder):
                missing = [path for path in sizes if not touch(path)]
                if missing:
                    self._make_room(sum(map(sizes.__getitem__, missing)))
            for path in missing:
                with replacing(path) as partial, partial.open("wb") as file:
                    file.writelines(
                        [*(part.data for part in files[path]), checksum(files[path], path)]
                    )
            for path in reversed(sizes):  # a prefix then loses its end before its beginning
                touch(path)
        except DraftlineError as error:
            log.warning("a prefix is not kept on disk: %s", error)

    def _make_room(self, nbytes: int) -> None:
        """Removes the files that were used longest ago, and never one that is not of this kind."""
        evict(_own_files(self._folder), self._limit - nbytes)


def _own_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if _OWN_FILE.fullmatch(path.name)]


def _make_private(folder: Path) -> None:
    """A folder that holds other files too, such as /tmp, keeps its own mode."""
    with suppress(OSError):  # it may be another user's
        own = _own_files(folder)
        if len(own) == len(os.listdir(folder)):
            folder.chmod(0o700)
        for path in own:
            path.chmod(0o600)


def _state_of(page: Path) -> Path:
    return page.with_suffix(".state")


def _read_file(path: Path, record: Record) -> bool:
    """Fills `record`, or drops a file that is damaged."""
    if read_record(record, path):
        return True
    with suppress(OSError):
        path.unlink()
        log.warning("%s was damaged, and is dropped", path)
    return False
