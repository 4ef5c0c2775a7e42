"""The file of results: JSON Lines, in which each row's id leads to the prompt that it answers."""

import json
import os
import re
import shutil
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import Timeout

from draftline.errors import UsageError
from draftline.logger import log
from draftline.prompts.rows import Prompt
from draftline.storage import lock_for, replacing, writing

FORMAT_VERSION = 1

_OPENING = b'{"format_version": '
_PLACE = re.compile(r"(line|item) \d+")


class ResultsFile:
    """A row is on the disk before the next is begun, and one that a kill cut short is dropped."""

    def __init__(self, path: Path) -> None:
        self._path, self._settings = path, ""
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a plain file; name a file for the results")
        with ExitStack() as resources:
            resources.enter_context(_sole_use(path))
            self._file = self._open()
            resources.callback(lambda: self._file.close())
            self._labels: dict[str, dict[str, Any]] = {}
            self._stored_settings = set[str]()
            self._whole_bytes = self._read()
            self._resources = resources.pop_all()

    @property
    def done(self) -> Collection[str]:
        return self._labels.keys()

    def close(self) -> None:
        self._resources.close()

    def use_settings(self, settings: str, equivalents: Collection[str] = ()) -> None:
        """It comes before any change to the file."""
        if not self._stored_settings <= {settings, *equivalents}:
            raise UsageError(
                f"{self._path} holds results for another model or other options; use the same "
                "weights and flags to go on with it, or name another file"
            )
        self._settings = settings
        if self._file.seek(0, os.SEEK_END) != self._whole_bytes:
            self._file.truncate(self._whole_bytes)
        self._file.seek(max(self._whole_bytes - 1, 0))
        if self._file.read(1) not in (b"", b"\n"):
            self._file.write(b"\n")

    def follow(self, rows: Mapping[str, Prompt]) -> None:
        """Gives each result the id and line that its row has now. One whose row has gone is moved
        to another file if its id could now be taken for a different row's."""
        labels = {key: _label(rows[key]) for key in self._labels if key in rows}
        ids = {_id_in(_label(prompt)) for prompt in rows.values()}
        strays = {key: _id_in(label) for key, label in self._labels.items() if key not in rows}
        stale = {key for key, name in strays.items() if name in ids or _PLACE.fullmatch(name)}
        if not stale and all(self._labels[key] == label for key, label in labels.items()):
            return
        path = self._path.resolve()
        if stale:
            aside = self._path.with_suffix(f".superseded{self._path.suffix}")
            with replacing(aside) as partial:
                earlier = aside.read_bytes().splitlines() if aside.exists() else []
                moved = (_encoded(row) for row in self.rows() if row["key"] in stale)
                # A run that was killed may have moved these rows already.
                lines = dict.fromkeys([*(line + b"\n" for line in earlier), *moved])
                partial.write_bytes(b"".join(lines))
            log.info("answers to %d changed or removed rows are now in %s", len(stale), aside)
        self._file.close()  # Windows cannot replace an open file
        with replacing(path, private=sys.platform != "win32") as partial:  # until it has its mode
            shutil.copymode(path, partial)
            with partial.open("wb") as file:
                kept = (row for row in self.rows() if row["key"] not in stale)
                file.writelines(_encoded(row | labels.get(row["key"], {})) for row in kept)
        self._file = self._open()
        self._labels = {key: label for key, label in self._labels.items() if key not in stale}
        self._labels |= labels

    def add(self, key: str, prompt: Prompt, fields: Mapping[str, Any]) -> None:
        row = {"format_version": FORMAT_VERSION, **_label(prompt), **fields}
        data = _encoded(row | {"key": key, "settings": self._settings})
        end = self._file.seek(0, os.SEEK_END)
        try:
            while data:
                data = data[self._file.write(data) :]
            os.fsync(self._file.fileno())
        except OSError as error:
            self._file.truncate(end)
            raise OSError(
                f"cannot write {self._path} ({error.strerror}); make room and run the job again"
            ) from error

    def _open(self) -> BinaryIO:
        try:
            return self._path.open("a+b", buffering=0)
        except OSError as error:
            raise UsageError(
                f"cannot write {self._path} ({error.strerror}); check the path"
            ) from error

    def rows(self) -> Iterator[dict[str, Any]]:
        with self._path.open("rb") as lines:
            yield from map(json.loads, filter(bytes.strip, lines))

    def _read(self) -> int:
        """Returns the bytes that whole rows take."""
        whole = 0
        with self._path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    if line.strip():
                        self._note(json.loads(line))
                except UsageError:
                    raise
                except (ValueError, KeyError, TypeError, RecursionError):
                    torn = line.startswith(_OPENING) or _OPENING.startswith(line)
                    if line.endswith(b"\n") or not torn:
                        raise UsageError(
                            f"{self._path}, line {number}: this is not a result of draftline "
                            "batch; name another file for the results"
                        ) from None
                    break
                whole += len(line)
        return whole

    def _note(self, row: Mapping[str, Any]) -> None:
        if row["format_version"] > FORMAT_VERSION:
            raise UsageError(f"{self._path} was written by a later draftline; upgrade to go on")
        names = ("custom_id",) if "custom_id" in row else ("id", "line")
        self._stored_settings.add(row["settings"])
        self._labels[row["key"]] = {name: row.get(name) for name in names}


def holds_results(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_OPENING)) == _OPENING


@contextmanager
def _sole_use(path: Path) -> Iterator[None]:
    lock = lock_for(real := path.resolve())
    if not real.parent.is_dir():
        raise UsageError(f"cannot write {path} (there is no such folder); check the path")
    with writing(path), suppress(Timeout):
        lock.acquire(blocking=False)
    if not lock.is_locked or not os.path.exists(lock.lock_file):  # its holder may have removed it
        lock.release()
        raise UsageError(f"another job is writing {path}; wait for it to end")
    try:
        yield
    finally:
        with suppress(OSError):  # on Windows, the release removes it
            os.unlink(lock.lock_file)
        lock.release()


def _label(prompt: Prompt) -> dict[str, Any]:
    if prompt.is_api_request:
        return {"custom_id": prompt.record["custom_id"]}
    own = prompt.record.get("id")
    return {"id": prompt.id if own is None or own != own else own, "line": prompt.number}


def _id_in(label: Mapping[str, Any]) -> str:
    return str(label.get("custom_id", label.get("id")))


def _encoded(row: Mapping[str, Any]) -> bytes:
    return (json.dumps(row, ensure_ascii=False) + "\n").encode()
