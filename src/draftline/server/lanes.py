"""Runs the work that grows with a request on other threads than the event loop's and the engine's.

Large requests queue in lanes by size, one thread to a lane. So a request waits only for others of
about its own size, and few large ones take memory at once.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import TypeVar

_Result = TypeVar("_Result")

body_bytes = ContextVar("body_bytes", default=0)
"""The size of the request that this task is answering."""

_LARGE_BYTES = 16 << 10
_lanes: dict[int, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1))


async def in_lane(work: Callable[..., _Result], *arguments: object) -> _Result:
    size = body_bytes.get()
    lane = _lanes[size.bit_length()] if size >= _LARGE_BYTES else None
    return await asyncio.get_running_loop().run_in_executor(lane, work, *arguments)
