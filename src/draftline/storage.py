"""Writes files so that a kill or a full disk leaves the earlier one whole."""

import os
import re
import socket
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import platformdirs
import psutil
from filelock import BaseFileLock, FileLock

from draftline import windows
from draftline.errors import DraftlineError, one_line

_HOST = f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"
_PARTIAL = re.compile(r"\..+\.(?P<pid>\d{1,9})(-(?P<host>[0-9a-f]{8}))?\.partial")
_ABANDONED_SECONDS = 3600  # with no write
_MOVE_RETRIES = 30 if sys.platform == "win32" else 0


def cache_path(*parts: str) -> Path:
    """A place for what can be worked out again."""
    if home := os.environ.get("XDG_CACHE_HOME"):  # on every system, as for the Hub's cache
        return Path(home, "draftline", *parts)
    return platformdirs.user_cache_path("draftline", appauthor=False).joinpath(*parts)


def make_private(path: Path) -> None:
    if sys.platform == "win32":
        windows.restrict_to_owner(path)
    else:
        path.chmod(0o700 if path.is_dir() else 0o600)


def lock_for(path: Path) -> BaseFileLock:
    """Returns a lock between processes, on a file beside `path` so that `path` can be replaced."""
    return FileLock(path.with_name(f".{path.name}.lock"), thread_local=False)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except DraftlineError:
        raise
    except Exception as error:  # each library that writes has its own error for a full disk
        cause = getattr(error, "strerror", None) or one_line(error)
        remedy = "close what has it open" if isinstance(error, PermissionError) else "make room"
        raise DraftlineError(
            f"cannot write {path} ({cause}); {remedy}, or check the path"
        ) from error


@contextmanager
def replacing(path: Path, *, private: bool = True) -> Iterator[Path]:
    """Yields a name to write to. That file takes the place of `path` once it is on the disk.
    A `private` file, and a folder that is made for it, are for their owner alone."""
    partial = path.with_name(f".{path.name}.{os.getpid()}-{_HOST}.partial")
    try:
        with writing(path):
            is_new = not path.parent.exists()
            path.parent.mkdir(0o700 if private else 0o777, parents=True, exist_ok=True)
            _sweep_once(path.parent)
            partial.touch(0o600 if private else 0o666)
            if private and sys.platform == "win32":  # it has no modes
                for made in [path.parent] * is_new + [partial]:
                    make_private(made)
            yield partial
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            _move(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()


def _move(source: Path, target: Path) -> None:
    """Windows refuses while either is open, as it may be for a moment in a virus scanner."""
    for _ in range(_MOVE_RETRIES):
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(0.1)
    os.replace(source, target)


def write_text(path: Path, text: str) -> None:
    with replacing(path, private=False) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")


def remove_abandoned_files(folder: Path) -> None:
    """Removes the partial files that killed processes left. Where the writer ran on another
    machine, only a file's age can show that."""
    for path in folder.glob(".*.partial"):
        if found := _PARTIAL.fullmatch(path.name):
            is_dead = found["host"] == _HOST and not psutil.pid_exists(int(found["pid"]))
            with suppress(OSError):
                if is_dead or time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    path.unlink()


_sweep_once = cache(remove_abandoned_files)  # a folder of prefixes is written often, and is large
