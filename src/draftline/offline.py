"""Answers a file of prompts into a file of results, and takes up again where it was stopped."""

import fcntl
import hashlib
import json
import os
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO

from draftline.engine.request import Request
from draftline.engine.results import Result, result_record
from draftline.engine.streams import as_completed
from draftline.errors import UsageError
from draftline.runtime import Runtime
from draftline.sampling.params import GenerateOptions, SamplingParams
from draftline.text.prompts import Prompt

FORMAT_VERSION = 1

_OPENING = b'{"format_version": '
_ROW_OPTIONS = (*GenerateOptions.__annotations__, "chat_template_kwargs")


def fingerprint(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def settings_of(model: str, weights: str, dtype: str, max_tokens: int, raw: bool) -> dict[str, str]:
    """Only what can change an answer, so that a later release's options change nothing."""
    names = {"model": model.rstrip("/"), "weights": weights, "dtype": dtype}
    return names | {"max_tokens": str(max_tokens), "raw": str(raw)}


def keyed(prompts: Sequence[Prompt]) -> dict[str, Prompt]:
    """A row is known by what it holds, so that mending or adding others does not move it."""
    seen, rows = Counter[str](), {}
    for prompt in prompts:
        content = fingerprint(prompt.record)
        seen[content] += 1
        rows[f"{content}-{seen[content]}"] = prompt
    return rows


class ResultsFile:
    """JSON Lines. A row is on the disk before the next is begun, and one that a kill cut short is
    dropped when the file is next opened."""

    def __init__(self, path: Path, settings: str) -> None:
        self._path, self._settings = path, settings
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a plain file; name a file for the results")
        try:
            self._file: BinaryIO = path.open("a+b", buffering=0)
        except OSError as error:
            raise UsageError(f"cannot write {path} ({error.strerror}); check the path") from error
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.done = self._read()
        except BlockingIOError:
            self.close()
            raise UsageError(f"another job is writing {path}; wait for it to end") from None
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def add(self, key: str, prompt: Prompt, result: Result) -> None:
        row = {"format_version": FORMAT_VERSION, "id": prompt.record.get("id", prompt.id)}
        row |= {"line": prompt.number, **result_record(result)}
        row |= {"key": key, "settings": self._settings}
        data, end = (json.dumps(row, ensure_ascii=False) + "\n").encode(), self._size()
        try:
            while data:
                data = data[self._file.write(data) :]
            os.fsync(self._file.fileno())
        except OSError as error:
            self._file.truncate(end)
            raise OSError(
                f"cannot write {self._path} ({error.strerror}); make room and run the job again"
            ) from error

    def _size(self) -> int:
        return self._file.seek(0, os.SEEK_END)

    def _read(self) -> set[str]:
        keys, whole = set(), 0
        with self._path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    row = json.loads(line) if line.strip() else None
                    if row is not None:
                        self._check(row["format_version"], row["settings"])
                        keys.add(row["key"])
                except UsageError:
                    raise
                except (ValueError, KeyError, TypeError, RecursionError):
                    torn = line.startswith(_OPENING) or _OPENING.startswith(line)
                    if line.endswith(b"\n") or not torn:
                        raise UsageError(
                            f"{self._path}, line {number}: this is not a result of draftline "
                            "batch; name another file for the results"
                        ) from None
                    self._file.truncate(whole)
                    return keys
                whole += len(line)
        if whole and not line.endswith(b"\n"):
            self._file.write(b"\n")
        return keys

    def _check(self, version: int, settings: str) -> None:
        if version > FORMAT_VERSION:
            raise UsageError(f"{self._path} was written by a later draftline; upgrade to go on")
        if settings != self._settings:
            raise UsageError(
                f"{self._path} holds results for another model or other options; use the same "
                "flags to go on with it, or name another file"
            )


def request_for(runtime: Runtime, prompt: Prompt, options: GenerateOptions, raw: bool) -> Request:
    """The row's own options take the place of these."""
    own = {name: value for name, value in prompt.record.items() if name in _ROW_OPTIONS}
    given: dict[str, Any] = dict(options) | {k: v for k, v in own.items() if v is not None}
    variables = given.pop("chat_template_kwargs", None)
    return runtime.request(
        runtime.as_input(prompt.content, raw), SamplingParams(**given), variables
    )


def answer(
    runtime: Runtime,
    rows: Mapping[str, Prompt],
    options: GenerateOptions,
    *,
    raw: bool,
    concurrency: int,
) -> Generator[tuple[str, Result | Exception], None, None]:
    """Each row's result or error, as it comes."""
    refused: list[tuple[str, Exception]] = []

    def requests() -> Iterator[tuple[str, Request]]:
        for key, prompt in rows.items():
            try:
                yield key, request_for(runtime, prompt, options, raw)
            except UsageError as error:
                refused.append((key, error))

    with closing(as_completed(runtime.scheduler, requests(), concurrency)) as results:
        for result in results:
            while refused:
                yield refused.pop(0)
            yield result
    yield from refused
