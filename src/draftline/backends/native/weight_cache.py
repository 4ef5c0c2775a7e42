"""Keeps on disk the matrices that were quantised at load, so that the next start only reads them.

An entry is one file for a model: each matrix's packed bytes, followed by their CRC-32. Its name is
a hash of all that decides those bytes, so nothing stale is ever found, and an entry that is no
longer used ages out.
"""

import hashlib
import os
import shutil
import zlib
from contextlib import suppress
from functools import cache
from itertools import accumulate
from pathlib import Path

import numpy as np

from draftline import checks
from draftline.backends.native import _kernels
from draftline.backends.native.assembly import Matrices
from draftline.backends.native.layout import Segment
from draftline.checkpoint.tensors import read_into
from draftline.errors import DraftlineError
from draftline.logger import log
from draftline.storage import cache_path, remove_abandoned_files, replacing

FORMAT_VERSION = 1
SMALLEST_ENTRY = 1 << 20  # bytes; less is quantised in a moment

_LIMIT_VARIABLE, _USUAL_LIMIT = "DRAFTLINE_WEIGHT_CACHE_SIZE", "20GB"
_CHECKSUM_BYTES = 4


class CacheEntry:
    def __init__(self, matrices: Matrices, instruction_set: str) -> None:
        self._matrices = {
            segment: matrix for segment, matrix in matrices.items() if segment.is_quantised_here
        }
        sizes = (segment.nbytes + _CHECKSUM_BYTES for segment in self._matrices)
        *offsets, self._nbytes = accumulate(sizes, initial=0)
        self._offsets = dict(zip(self._matrices, offsets, strict=True))
        self._path, self._is_whole = None, True
        if self._nbytes >= SMALLEST_ENTRY and self._nbytes <= _limit():
            sources = [
                (segment.format, [tensor.identity() for tensor in segment.tensors])
                for segment in self._matrices
            ]
            key = hashlib.sha256(repr((build_id(), instruction_set, sources)).encode()).hexdigest()
            self._path = cache_path("weights", f"v{FORMAT_VERSION}-{key[:32]}")

    def restore(self, segment: Segment) -> bool:
        """Fills its matrix, or leaves that as zeros. Threads may call it at once."""
        if not self._path or segment not in self._matrices:
            return False
        packed, start = self._matrices[segment].packed, self._offsets[segment]
        checksum = np.empty(_CHECKSUM_BYTES, np.uint8)
        with suppress(OSError):
            read_into(checksum, self._path, start + len(packed))
            read_into(packed, self._path, start)
            if checksum.tobytes() == self._checksum(segment):
                return True
        packed[:], self._is_whole = 0, False
        return False

    def save(self) -> None:
        """Once every matrix is filled. A cache that cannot be written only costs time."""
        if not self._path:
            return
        if self._is_whole:
            with suppress(OSError):
                os.utime(self._path)
            return
        try:
            with replacing(self._path) as partial:
                self._path.unlink(missing_ok=True)
                _make_room(self._path.parent, self._nbytes)
                with partial.open("wb") as file:
                    for segment, matrix in self._matrices.items():
                        file.writelines([matrix.packed.data, self._checksum(segment)])
        except DraftlineError as error:
            log.warning("the quantised weights are not kept for the next start: %s", error)

    def _checksum(self, segment: Segment) -> bytes:
        """It covers the entry's name and the matrix's place too."""
        place = zlib.crc32(f"{self._path and self._path.name} {self._offsets[segment]}".encode())
        checksum = zlib.crc32(self._matrices[segment].packed.data, place)
        return checksum.to_bytes(_CHECKSUM_BYTES, "little")


def _limit() -> int:
    limit = os.environ.get(_LIMIT_VARIABLE) or _USUAL_LIMIT
    return 0 if limit == "0" else checks.size(_LIMIT_VARIABLE, limit)


@cache
def build_id() -> int:
    """The layout in memory, and the quantiser, may change with any build of the extension."""
    return zlib.crc32(Path(_kernels.__file__).read_bytes())


def _make_room(folder: Path, nbytes: int) -> None:
    """Removes the entries that were used longest ago. The new one takes at most half of the disk's
    free space."""
    remove_abandoned_files(folder)
    entries = []
    for path in folder.iterdir():
        with suppress(FileNotFoundError):  # another process may be making room too
            entries.append((path, path.stat()))
    total = nbytes
    for path, status in sorted(entries, key=lambda entry: -entry[1].st_mtime):
        total += status.st_size
        if total > _limit() and path.suffix != ".partial":
            path.unlink(missing_ok=True)
    if shutil.disk_usage(folder).free < 2 * nbytes:
        raise OSError("the disk is nearly full")
