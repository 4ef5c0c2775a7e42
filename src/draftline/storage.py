"""Writes files so that a kill or a full disk leaves the earlier one whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from draftline.errors import DraftlineError, one_line


def cache_path(*parts: str) -> Path:
    """A place for what can be worked out again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "draftline", *parts)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except DraftlineError:
        raise
    except Exception as error:  # each library that writes has its own error for a full disk
        cause = getattr(error, "strerror", None) or one_line(error)
        raise DraftlineError(
            f"cannot write {path} ({cause}); make room, or check the path"
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a name to write to. That file takes the place of `path` once it is on the disk."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def remove_partial_files(folder: Path) -> None:
    """Those that a kill left behind. Nothing may be writing there."""
    for path in folder.rglob(".*.partial"):
        path.unlink(missing_ok=True)
