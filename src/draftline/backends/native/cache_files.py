"""What the two caches on disk share. Any process may remove a file of theirs at any time."""

import os
import time
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from draftline.backends.native import _kernels
from draftline.checkpoint.identity import read_into

CHECKSUM_BYTES = 4

Record = Sequence[NDArray[np.uint8]]
"""Buffers that lie end to end in a file. A CRC-32 of them and their place follows."""


@cache
def build_id() -> int:
    """The layout in memory, and the quantiser, may change with any build of the extension."""
    return zlib.crc32(Path(_kernels.__file__).read_bytes())


def checksum(record: Record, path: Path, start: int = 0) -> bytes:
    value = zlib.crc32(f"{path.name} {start}".encode())
    for part in record:
        value = zlib.crc32(part.data, value)
    return value.to_bytes(CHECKSUM_BYTES, "little")


def read_record(record: Record, path: Path, start: int = 0) -> bool:
    """Fills the buffers, and returns whether they are whole."""
    stored, place = np.empty(CHECKSUM_BYTES, np.uint8), start
    with suppress(OSError):
        for part in (*record, stored):
            read_into(part, path, place)
            place += len(part)
        return stored.tobytes() == checksum(record, path, start)
    return False


def touch(path: Path, nanoseconds: int | None = None) -> bool:
    """Marks a file as used, by default just now, and returns whether it is there."""
    with suppress(OSError):
        os.utime(path, ns=(nanoseconds or time.time_ns(),) * 2)
        return True
    return False


def evict(paths: Iterable[Path], room: int) -> None:
    """Removes the files that were used longest ago, until the rest fit in `room` bytes."""
    files = []
    for path in paths:
        with suppress(FileNotFoundError):
            files.append((path.stat(), path))
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
        if (room := room - status.st_size) < 0:
            with suppress(PermissionError):  # on Windows, another process is reading it
                path.unlink(missing_ok=True)
