"""Keeps what `learned` has observed in a file that any number of processes may share.

It is a NumPy .npz archive of `format_version`, `model`, `model_name` and `observations`. A process
adds its own new observations to those that the file holds at that moment, under a lock.
"""

import os
import shutil
import threading
import time
import weakref
from pathlib import Path

import numpy as np

from draftline._loops import NextTokenTable
from draftline.checkpoint.protocol import Checkpoint
from draftline.errors import DraftlineError, ModelError, UsageError
from draftline.logger import log
from draftline.storage import lock_for, replacing, writing

FORMAT_VERSION = 1
OBSERVATION = np.dtype(
    [
        ("salt", "<u8"),
        ("prompt", "<u8"),
        ("context", "<i4", 8),
        ("tokens", "<i4", 8),
        ("probabilities", "<f2", 8),
    ]
)
"""The layout of `Observation` in `csrc/step/next_token_table.h`."""

_SAVE_EVERY_SECONDS = 60
_REMEDY = "name another memory file"


class MemoryFile:
    """It fills the table. What the table gains is saved now and then, and when this object or the
    process ends."""

    def __init__(self, path: Path, target: Checkpoint, table: NextTokenTable) -> None:
        self._writer = _Writer(path, target, table)
        self._due = time.monotonic() + _SAVE_EVERY_SECONDS
        weakref.finalize(self, self._writer.finish)

    def save_if_due(self) -> None:
        """It does not wait for the disk."""
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _SAVE_EVERY_SECONDS
            self._writer.start()


class _Writer:
    def __init__(self, path: Path, target: Checkpoint, table: NextTokenTable) -> None:
        self._path, self._table = Path(os.path.realpath(path)), table
        self._digests, self._model_name = _digests(target), target.name
        table.add(_read(path, self._digests))
        folder = self._path.parent
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise UsageError(f"cannot write in the folder {folder}; make it, or {_REMEDY}")
        self._saved, self._process = table.count, os.getpid()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        if not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._save, args=self._unsaved())
            self._thread.start()

    def finish(self) -> None:
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()
        self._save(*self._unsaved())

    def _unsaved(self) -> tuple[bytes, int]:
        return self._table.since(self._saved), self._table.count

    def _save(self, new: bytes, count: int) -> None:
        if not new or os.getpid() != self._process:  # a fork would save its parent's again
            return
        path = self._path
        try:
            with writing(path), lock_for(path):
                self._write(_read(path, self._digests) + new)
            self._saved = count
        except DraftlineError as error:
            log.warning("what was learned has not been saved: %s", error)

    def _write(self, observations: bytes) -> None:
        with replacing(self._path) as partial:
            if self._path.exists():
                shutil.copymode(self._path, partial)
            with partial.open("wb") as file:
                np.savez(
                    file,
                    format_version=FORMAT_VERSION,
                    model=self._digests[0],
                    model_name=self._model_name,
                    observations=np.frombuffer(observations, OBSERVATION)[-self._table.capacity :],
                )


def read_memory(path: Path, target: Checkpoint) -> bytes:
    """For a run that adds nothing to the file."""
    if not os.path.exists(path):
        raise UsageError(f"there is no memory file {path}; fill it first, with draftline batch")
    return _read(path, _digests(target))


def _read(path: Path, digests: list[str]) -> bytes:
    """A file that is missing or empty holds nothing yet."""
    try:
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a plain file; {_REMEDY}")
        if not path.exists() or not path.stat().st_size:
            return b""
        with path.open("rb") as file, np.load(file) as stored:
            if int(stored["format_version"]) > FORMAT_VERSION:
                raise UsageError(f"{path} is from a later draftline; upgrade, or {_REMEDY}")
            if str(stored["model"]) not in digests:
                name = str(stored["model_name"])
                raise UsageError(f"{path} was learned from other weights, {name!r}; {_REMEDY}")
            observations: np.ndarray = stored["observations"]
        if observations.dtype != OBSERVATION or observations.ndim != 1:
            raise ValueError
    except UsageError:
        raise
    except PermissionError as error:
        raise UsageError(f"cannot read {path} ({error.strerror}); {_REMEDY}") from error
    except Exception as error:  # NumPy and zipfile have many, for a file that is not theirs
        raise UsageError(
            f"{path} is damaged, or is not a memory file of draftline; {_REMEDY}"
        ) from error
    return observations.tobytes()


def _digests(target: Checkpoint) -> list[str]:
    """Returns those by which a file may know the model. The first is the one to write."""
    try:
        return [target.weights_digest(), target.weights_digest(sampled=True)]
    except ModelError:  # it was given already loaded, and has no files
        return [target.name]
