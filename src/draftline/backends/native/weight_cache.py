"""Keeps on disk the matrices that were quantised at load, so that the next start only reads them.

An entry is one file for a model: each matrix's packed bytes, followed by their CRC-32. Its name is
a hash of all that decides those bytes, so nothing stale is ever found, and an entry that is no
longer used ages out.
"""

import hashlib
import os
import shutil
from itertools import accumulate

from draftline import checks
from draftline.backends.native.assembly import Matrices
from draftline.backends.native.cache_files import (
    CHECKSUM_BYTES,
    build_id,
    checksum,
    evict,
    read_record,
    touch,
)
from draftline.backends.native.layout import Segment
from draftline.errors import DraftlineError
from draftline.logger import log
from draftline.storage import cache_path, remove_abandoned_files, replacing

FORMAT_VERSION = 1
SMALLEST_ENTRY = 1 << 20  # bytes; less is quantised in a moment

_LIMIT_VARIABLE, _USUAL_LIMIT = "DRAFTLINE_WEIGHT_CACHE_SIZE", "20GB"


class CacheEntry:
    def __init__(self, matrices: Matrices, instruction_set: str) -> None:
        self._matrices = {
            segment: matrix for segment, matrix in matrices.items() if segment.is_quantised_here
        }
        sizes = (segment.nbytes + CHECKSUM_BYTES for segment in self._matrices)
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
        packed = self._matrices[segment].packed
        if read_record([packed], self._path, self._offsets[segment]):
            return True
        packed[:], self._is_whole = 0, False
        return False

    def save(self) -> None:
        """Once every matrix is filled. A cache that cannot be written only costs time."""
        if not self._path or (self._is_whole and touch(self._path)):
            return
        try:
            with replacing(self._path) as partial:
                self._path.unlink(missing_ok=True)
                remove_abandoned_files(folder := self._path.parent)
                evict(folder.glob("v*"), _limit() - self._nbytes)
                if shutil.disk_usage(folder).free < 2 * self._nbytes:
                    raise OSError("the disk is nearly full")
                with partial.open("wb") as file:
                    for matrix in self._matrices.values():
                        check = checksum([matrix.packed], self._path, file.tell())
                        file.writelines([matrix.packed.data, check])
        except DraftlineError as error:
            log.warning("the quantised weights are not kept for the next start: %s", error)


def _limit() -> int:
    limit = os.environ.get(_LIMIT_VARIABLE) or _USUAL_LIMIT
    return 0 if limit == "0" else checks.size(_LIMIT_VARIABLE, limit)
