"""Loads models on demand within one budget, and unloads them when idle or when room is needed."""

import asyncio
import gc
import math
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from draftline import checks
from draftline.backends import machine
from draftline.backends.selection import SharedResources
from draftline.checkpoint.registry import open_checkpoint
from draftline.engine.scheduler import Load
from draftline.errors import DraftlineError, ModelError
from draftline.logger import log
from draftline.runtime import EngineArgs, Runtime
from draftline.server.catalogue import Entry
from draftline.server.errors import ApiError
from draftline.server.events import Event, ServiceRequest
from draftline.server.service import LocalService

_Result = TypeVar("_Result")

_BUDGET_SHARE = 0.8  # of the memory that is free at the start
_KV_SHARE, _LEAST_KV_SHARE = 1 / 4, 1 / 32  # of the budget, for each model
_MOST_CONTEXTS = 4  # so that a small model does not take a large share


@dataclass(eq=False)
class Resident:
    entry: Entry
    loading: "asyncio.Task[None]" = field(init=False)
    service: LocalService | None = None
    location: Path | None = None
    weight_bytes: int = 0
    kv_bytes: int = 0
    requests: int = 0
    """Those under way, or waiting for it to load."""
    idle: asyncio.Event = field(default_factory=asyncio.Event)
    last_used: float = 0
    keep_alive: float | None = None
    """The latest that a request has set."""
    expires: float = math.inf
    timer: asyncio.TimerHandle | None = None

    @property
    def nbytes(self) -> int:
        return self.weight_bytes + self.kv_bytes


class ModelPool:
    """A `Service` for the event loop's thread. One thread loads and unloads, a model at a time."""

    def __init__(self, arguments: Mapping[str, Any], budget: str | None, keep_alive: float) -> None:
        """`arguments` are those of `EngineArgs` that all models share."""
        self._arguments, self._keep_alive = arguments, keep_alive
        self._is_strict = budget is not None
        self._budget = int(_BUDGET_SHARE * machine.free_memory())
        if budget is not None:
            self._budget = checks.size("--memory-budget", budget)
        kv_memory = arguments["kv_memory"]
        self._kv_memory = kv_memory and checks.size("kv_memory", kv_memory)
        self._shared, self._thread = SharedResources(), ThreadPoolExecutor(1, "draftline-loader")
        self._residents: dict[Entry, Resident] = {}
        self._leaving: Resident | None = None
        self._turn, self._tasks = asyncio.Lock(), set[asyncio.Task[None]]()
        log.info("models load on demand, within %.3g GB", self._budget / 1e9)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        for resident in self.loaded():
            self._close(resident)

    def loaded(self) -> list[Resident]:
        residents = *self._residents.values(), self._leaving
        return [resident for resident in residents if resident and resident.service]

    async def loads(self) -> dict[str, Load]:
        """The sum over the loaded models."""
        loads = [Load(), *(resident.service.load for resident in self.loaded() if resident.service)]
        return {"0": Load(*map(sum, zip(*loads, strict=True)))}

    async def answer(self, request: ServiceRequest) -> AsyncGenerator[Event, None]:
        assert request.model
        if not (resident := self._residents.get(request.model)):
            resident = self._residents[request.model] = Resident(request.model)
            resident.loading = self._start(self._load(resident))
        resident.requests += 1
        resident.idle.clear()
        try:
            await asyncio.shield(resident.loading)
            assert resident.service
            async with aclosing(resident.service.answer(request)) as events:
                async for event in events:
                    yield event
        except DraftlineError as error:  # a client would retry a 500, and so load it again
            yield ApiError(400, str(error), "model", "model_not_loaded")
        finally:
            self._release(resident, request.keep_alive)

    async def unload(self, entry: Entry) -> None:
        """Does nothing to a model that is in use."""
        async with self._turn:
            if (
                (resident := self._residents.get(entry))
                and resident.service
                and not resident.requests
            ):
                await self._unload(resident)

    def _release(self, resident: Resident, keep_alive: float | None) -> None:
        if keep_alive is not None:
            resident.keep_alive = keep_alive
        seconds = self._keep_alive if resident.keep_alive is None else resident.keep_alive
        resident.requests, resident.last_used = resident.requests - 1, time.time()
        resident.expires = resident.last_used + seconds
        if resident.timer:
            resident.timer.cancel()
        if not resident.requests:
            resident.idle.set()
            if seconds < math.inf and self._residents.get(resident.entry) is resident:
                resident.timer = asyncio.get_running_loop().call_later(
                    seconds, lambda: self._start(self.unload(resident.entry))
                )

    async def _load(self, resident: Resident) -> None:
        try:
            async with self._turn:
                await self._in_thread(self._size, resident)
                if all(other.location != resident.location for other in self.loaded()):
                    await self._make_room(resident.weight_bytes)
                resident.service = await self._in_thread(self._service_for, resident)
                await self._make_room(0, resident)  # for its draft and its KV memory
        except BaseException:
            self._residents.pop(resident.entry, None)
            raise

    def _size(self, resident: Resident) -> None:
        """Its KV memory does not depend on what else is loaded, so neither does its context."""
        source, trusts = resident.entry.source, self._arguments["trust_remote_code"]
        checkpoint = open_checkpoint(source, trust_remote_code=trusts)
        size, resident.location = checkpoint.weight_bytes(), checkpoint.location
        if self._is_strict and size > self._budget and self._arguments["weights"] == "stored":
            raise ModelError(
                f"{resident.entry.name} has {size:,} bytes of weights, and the memory budget is "
                f"{self._budget:,}; raise --memory-budget"
            )
        share = max(min(_KV_SHARE, 1 - size / self._budget), _LEAST_KV_SHARE)
        resident.weight_bytes = size
        resident.kv_bytes = self._kv_memory or int(share * self._budget)

    def _service_for(self, resident: Resident) -> LocalService:
        log.info("loading %s", resident.entry.name)
        own = {"model": resident.entry.source, "kv_memory": resident.kv_bytes}
        arguments = EngineArgs(**{**self._arguments, **own})
        runtime = Runtime.load(arguments, learns=False, shared=self._shared)
        if not self._kv_memory:
            enough = _MOST_CONTEXTS * runtime.engine.caches.bytes_for(runtime.inputs.context_length)
            runtime.budget.limit = resident.kv_bytes = min(resident.kv_bytes, enough)
        return LocalService(runtime)

    async def _make_room(self, nbytes: int, spared: Resident | None = None) -> None:
        """Idle models go first, and of those the one that was used longest ago."""
        while others := [resident for resident in self.loaded() if resident is not spared]:
            if self._used() + nbytes <= self._budget:
                return
            await self._unload(
                min(others, key=lambda resident: (resident.requests > 0, resident.last_used))
            )

    def _used(self) -> int:
        used = self._shared.weight_bytes()  # which has those of the native models, each once
        for resident in self.loaded():
            is_native = resident.service and resident.service.is_native
            used += resident.kv_bytes if is_native else resident.nbytes
        return used

    async def _unload(self, resident: Resident) -> None:
        """Its answers finish first. Later requests for it queue for a new load, so that a busy
        model cannot keep another out for ever."""
        self._leaving = self._residents.pop(resident.entry)
        if resident.timer:
            resident.timer.cancel()
        await resident.idle.wait()
        await self._in_thread(self._close, resident)
        log.info("unloaded %s", resident.entry.name)

    @staticmethod
    def _close(resident: Resident) -> None:
        if resident.service:
            resident.service.close()
        resident.service = None
        gc.collect()  # an engine is full of cycles

    async def _in_thread(self, work: Callable[[Resident], _Result], resident: Resident) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, resident)

    def _start(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """The loop holds a task only weakly."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task
