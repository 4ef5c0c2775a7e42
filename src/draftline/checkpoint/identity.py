"""Which weights a file holds: by its status for caches, and by its contents for stored results."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from draftline.errors import DraftlineError, ModelError, one_line
from draftline.logger import log
from draftline.storage import cache_path, replacing

_SMALLEST_CACHED = 64 << 20  # bytes; less is hashed in a moment


@dataclass(frozen=True)
class WeightFile:
    """A file as it was when the model was opened. A path may come to name another file, as when a
    trainer renames its next checkpoint into place."""

    path: Path
    inode: int
    size: int
    modified: int
    status_changed: int

    @classmethod
    def at(cls, path: Path) -> "WeightFile":
        with _explaining(path):
            status = os.stat(path)
        return cls(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def identity(self) -> tuple[int, ...]:
        """It changes when the contents may have."""
        return self.inode, self.size, self.modified, self.status_changed

    @contextmanager
    def reading(self) -> Iterator[Path]:
        """Raises ModelError afterwards, if what was read may have come from another file."""
        with _explaining(self.path):
            yield self.path
        # A new link or mode changes the status alone, and does no harm.
        if self.at(self.path).identity[:3] != self.identity[:3]:
            raise ModelError(f"{self.path} changed while it was in use; load the model again")

    def read_into(self, values: NDArray[np.uint8], start: int) -> None:
        with self.reading() as path:
            read_into(values, path, start)

    def sha256(self) -> str:
        """Hashes a large file only once, and keeps the result by the file's identity."""
        kept = cache_path("digests", "-".join(map(str, self.identity)))
        with suppress(OSError):
            return kept.read_text()
        if is_large := self.size >= _SMALLEST_CACHED:
            log.info("hashing %s, once", self.path.name)
        with self.reading() as path, path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if is_large:
            with suppress(DraftlineError), replacing(kept) as partial:
                partial.write_text(digest)
        return digest


def read_into(values: NDArray[np.uint8], path: Path, start: int) -> None:
    """Mapped pages would count towards the process's memory, beside the packed copy."""
    with open(path, "rb") as file:
        file.seek(start)
        if file.readinto(values.data) < values.nbytes:
            raise OSError("it was cut short while being read")


def digest_of(files: Iterable[WeightFile], sampled: bool) -> str:
    """Results and memory files of 2c96b27 hold the `sampled` digest, which misses most changes to
    one tensor."""
    digest = hashlib.sha256()
    for weights in files:
        if not sampled:
            digest.update(weights.sha256().encode())
            continue
        with weights.reading() as path, path.open("rb") as file:
            for place in range(256):
                file.seek(weights.size * place // 256)
                digest.update(file.read(1024))
    return digest.hexdigest()[:16]


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"cannot read {path} ({one_line(error)}); try again") from error
