"""Two ways for a caller to wait on the scheduler: for each chunk, or for whole answers."""

import threading
from collections import deque
from collections.abc import Generator, Iterable
from contextlib import closing
from itertools import islice
from typing import TypeVar

from draftline.engine.handles import RequestHandle
from draftline.engine.progress import OnProgress, ProgressLog
from draftline.engine.request import Request
from draftline.engine.results import Chunk, Result, collect
from draftline.engine.scheduler import Scheduler

Key = TypeVar("Key")

_READ_AHEAD = 8  # chunks


def stream(
    scheduler: Scheduler, request: Request, on_progress: OnProgress | None = None
) -> Generator[Chunk, None, None]:
    """It advances while it is waited for. It also keeps its place in steps that other threads
    run, for a few chunks, so that streams in different threads share their passes."""
    ready: deque[Chunk | Exception] = deque()
    reader, waiting = threading.get_ident(), False

    def is_active() -> bool:
        return (waiting or reader != threading.get_ident()) and len(ready) < _READ_AHEAD

    handle = RequestHandle(
        request, ready.append, is_active, on_progress=on_progress or ProgressLog()
    )
    try:
        scheduler.submit(handle)
        while True:
            reader, waiting = threading.get_ident(), True
            scheduler.run_until(lambda: ready)
            chunk, waiting = ready.popleft(), False
            if isinstance(chunk, Exception):
                raise chunk
            if chunk.finish_reason:
                break
            yield chunk
    finally:
        scheduler.cancel(handle)
    yield chunk


def as_completed(
    scheduler: Scheduler, requests: Iterable[tuple[Key, Request]], concurrency: int
) -> Generator[tuple[Key, Result | Exception], None, None]:
    with closing(chunks_as_completed(scheduler, requests, concurrency)) as answers:
        for key, chunks in answers:
            yield key, chunks if isinstance(chunks, Exception) else collect(chunks)


def chunks_as_completed(
    scheduler: Scheduler, requests: Iterable[tuple[Key, Request]], concurrency: int
) -> Generator[tuple[Key, list[Chunk] | Exception], None, None]:
    """Requests are taken from `requests` only as there is room for them."""
    handles: set[RequestHandle] = set()
    finished: deque[tuple[RequestHandle, Key, list[Chunk] | Exception]] = deque()

    def start(key: Key, request: Request) -> None:
        chunks: list[Chunk] = []

        def deliver(chunk: Chunk | Exception) -> None:
            if isinstance(chunk, Exception):
                return finished.append((handle, key, chunk))
            chunks.append(chunk)
            if chunk.finish_reason:
                finished.append((handle, key, chunks))

        handles.add(handle := RequestHandle(request, deliver))
        scheduler.submit(handle)

    waiting = iter(requests)
    try:
        while True:
            for key, request in islice(waiting, concurrency - len(handles)):
                start(key, request)
            if not handles:
                return
            scheduler.run_until(lambda: finished)
            handle, key, result = finished.popleft()
            handles.remove(handle)
            yield key, result
    finally:
        for handle in handles:
            scheduler.cancel(handle)
