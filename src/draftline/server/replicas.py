"""Answers requests on Ray Serve replicas. HTTP stays in this process, so the routes, limits and
metrics are the same ones, and a replica's death reaches a client as an error in its stream."""

import asyncio
import ipaddress
import logging
import math
import os
import pkgutil
import secrets
import socket
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

from draftline.backends import machine
from draftline.engine.scheduler import Load
from draftline.errors import DraftlineError, ModelError, UsageError, one_line
from draftline.logger import log
from draftline.runtime import EngineArgs, Runtime
from draftline.server.errors import ApiError
from draftline.server.events import Accepted, Event, ServiceRequest
from draftline.server.lanes import body_bytes
from draftline.server.service import LocalService

_REPORT_SECONDS = 0.5
_SILENT_SECONDS = 5  # after which a replica is taken to be dead

# Ray's private members that this module depends on. Any release may move them.
_API_SERVER = "ray._private.node:Node.start_api_server"
_ADD_PORT = "ray.serve._private.replica:add_port_to_grpc_server"
_ROUTER_LOOP = "ray.serve._private.router:SingletonThreadRouter._asyncio_loop"
_KNOWN_RAY = "2.61"


class _LoadBoard:
    """An actor to which replicas post their load and their log, or why they cannot start."""

    def __init__(self) -> None:
        self._posts: dict[str, tuple[float, Load]] = {}
        self._failure: str | None = None
        self._log: deque[tuple[int, str]] = deque(maxlen=1000)

    def post(self, replica: str, load: Load) -> None:
        self._posts[replica] = time.monotonic(), load

    def loads(self) -> dict[str, Load]:
        since = time.monotonic() - _SILENT_SECONDS
        self._posts = {name: post for name, post in self._posts.items() if post[0] > since}
        return {name: load for name, (_, load) in self._posts.items()}

    def log(self, level: int, message: str) -> None:
        self._log.append((level, message))

    def take_log(self) -> list[tuple[int, str]]:
        return [self._log.popleft() for _ in range(len(self._log))]

    def failure(self, message: str | None = None) -> str | None:
        self._failure = message or self._failure
        return self._failure


class _LogToBoard(logging.Handler):
    def __init__(self, board: Any) -> None:
        super().__init__()
        self._board = board

    def emit(self, record: logging.LogRecord) -> None:
        self._board.log.remote(record.levelno, f"replica {_own_name()}: {self.format(record)}")


class _Replica:
    def __init__(self, arguments: dict[str, Any], board: Any, log_level: int) -> None:
        ray: Any = import_module("ray")
        log.setLevel(log_level)
        log.addHandler(_LogToBoard(board))
        try:
            if ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback:
                _keep_on_loopback()
            self._service = LocalService(Runtime.load(EngineArgs(**arguments), learns=False))
        except DraftlineError as error:
            ray.get(board.failure.remote(str(error)))
            raise
        except Exception:
            log.exception("it failed to start:")
            raise
        self._posting = asyncio.get_running_loop().create_task(self._post(board))

    async def answer(self, request: ServiceRequest, size: int) -> AsyncGenerator[list[Event], None]:
        """With no stream, all events go at the end, so that it can be retried until then."""
        body_bytes.set(size)
        async with aclosing(self._service.answer(request)) as events:
            if request.stream:
                async for event in events:
                    yield [event]
            else:
                yield [event async for event in events]

    async def check_health(self) -> None:
        if not await self._service.loads():
            raise RuntimeError("the engine has stopped")

    async def _post(self, board: Any) -> None:
        while True:
            for load in (await self._service.loads()).values():
                board.post.remote(_own_name(), load)
            await asyncio.sleep(_REPORT_SECONDS)


class RayService:
    def __init__(self, handle: Any, board: Any) -> None:
        self._handle, self._board = handle.options(stream=True), board

    async def loads(self) -> dict[str, Load]:
        with suppress(Exception):  # then Ray itself is down
            loads: dict[str, Load] = await asyncio.wait_for(self._board.loads.remote(), 5)
            return loads
        return {}

    async def answer(self, request: ServiceRequest) -> AsyncGenerator[Event, None]:
        """A request of which nothing has come back is tried again, on another replica."""
        began = False
        for _ in range(3):
            batches = self._handle.answer.remote(request, body_bytes.get())
            try:
                async for events in batches:
                    for event in events:
                        began = began or not isinstance(event, Accepted)
                        yield event
                return
            except Exception as error:
                log.warning("a replica failed (%s)", type(error).__name__)
                if began:
                    break
            finally:
                batches.cancel()
        yield ApiError(
            503, "the replica that was answering has failed; try again", code="replica_failed"
        )


@contextmanager
def on_ray(
    arguments: dict[str, Any],
    replicas: int,
    gpus: float | None,
    address: str | None,
    max_requests: int,
) -> Iterator[RayService]:
    """`arguments` are for each replica's `EngineArgs`."""
    ray = _connect(address)
    from ray import serve

    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    name = f"draftline-{secrets.token_hex(4)}"
    try:
        if gpus is None:
            gpus = _gpu_share(arguments, ray.cluster_resources().get("GPU", 0), replicas)
        threads, cpus = _share_out(ray, arguments["threads"], replicas, gpus, local=not address)
        board = ray.remote(num_cpus=0, max_restarts=-1)(_LoadBoard).remote()
        deployment = serve.deployment(
            name="replica",
            num_replicas=replicas,
            max_ongoing_requests=max_requests,
            ray_actor_options={"num_cpus": cpus, "num_gpus": gpus},
            health_check_period_s=1,
            graceful_shutdown_wait_loop_s=0.2,
            logging_config={"enable_access_log": False, "log_level": "WARNING"},
        )(_Replica)
        serve.start(proxy_location="Disabled", logging_config={"log_level": "CRITICAL"})
        log.info("starting the replicas")
        own = _with_full_paths(arguments) | {"threads": threads}
        with _relaying_log(ray, board):
            try:
                handle = serve.run(
                    deployment.bind(own, board, log.level), name=name, route_prefix=None
                )
            except RuntimeError as error:
                cause = ray.get(board.failure.remote())
                raise ModelError(
                    cause or f"the replicas did not start ({one_line(error)}); see Ray's logs"
                ) from error
            yield RayService(handle, board)
    finally:
        if address:
            with suppress(Exception):  # it may never have started
                serve.delete(name)
        _halt_the_router()
        ray.shutdown()


@contextmanager
def _relaying_log(ray: Any, board: Any) -> Iterator[None]:
    """Repeats here what the replicas log."""
    stopping = threading.Event()

    def relay() -> None:
        is_last = False
        while not is_last:
            is_last = stopping.wait(_REPORT_SECONDS)
            with suppress(Exception):  # then Ray itself is down
                for level, message in ray.get(board.take_log.remote(), timeout=_SILENT_SECONDS):
                    log.log(level, message)  # the replica has escaped it

    (thread := threading.Thread(target=relay, daemon=True)).start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()


def _own_name() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


def _connect(address: str | None) -> Any:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if not address:  # in spite of its name, this keeps Ray on loopback on Linux too
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray

    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address:
            ray.init(address, **quiet)
        else:
            # With the dashboard and usage reports off, this process has no work left, and yet it
            # would ask three clouds' metadata addresses where it is running.
            _private(_API_SERVER, "it would probe cloud metadata addresses")
            with mock.patch(_API_SERVER.replace(":", ".")):
                ray.init("local", include_dashboard=False, object_store_memory=1 << 27, **quiet)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"cannot reach Ray at {address or 'this machine'} ({one_line(error)}); "
            "check --ray-address"
        ) from error
    return ray


def _private(name: str, consequence: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        raise DraftlineError(
            f"this version of Ray has no {name}, so {consequence}; "
            f"pip install 'ray[serve]~={_KNOWN_RAY}.0'"
        ) from None


def _keep_on_loopback() -> None:
    """Once a replica has started, Serve opens a port for calls to it on every interface, even if
    the rest of Ray is on loopback. It has no setting for that."""
    add_port = _private(_ADD_PORT, "a replica would listen on every interface")
    mock.patch(
        _ADD_PORT.replace(":", "."), lambda server, _: add_port(server, "127.0.0.1:0")
    ).start()


def _halt_the_router() -> None:
    """Serve's router follows the replicas from a thread that outlives Ray. If one comes up as Ray
    shuts down, that thread prints a traceback, or starts another Ray. It has no way to end, and
    complains if its loop stops, so it is left waiting."""
    try:
        loop = _private(_ROUTER_LOOP, "it may print a traceback as it shuts down")
    except DraftlineError as error:
        return log.warning("warning: %s", error)
    halted = threading.Event()

    def wait_for_ever() -> None:
        halted.set()
        threading.Event().wait()

    if loop:
        loop.call_soon_threadsafe(wait_for_ever)
        halted.wait(_SILENT_SECONDS)


def _gpu_share(arguments: dict[str, Any], gpus: float, replicas: int) -> float:
    """Each replica's, by default: a whole GPU, or as much of one as spreads them evenly."""
    may_use_any = arguments["device"] in ("auto", "cuda") and arguments["backend"] != "native"
    return 1 / math.ceil(replicas / gpus) if gpus and may_use_any else 0


def _share_out(
    ray: Any, threads: int | None, replicas: int, gpus: float, *, local: bool
) -> tuple[int, float]:
    """Each replica's threads, and the CPUs that Ray sets aside for it. Ray would wait for ever
    for what the cluster does not have."""
    have = ray.cluster_resources()
    if replicas * gpus > have.get("GPU", 0):
        raise UsageError(
            f"the replicas need {replicas * gpus:g} GPUs and Ray has {have.get('GPU', 0):g}; "
            "lower --replicas or --gpus-per-replica"
        )
    nodes = [node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]]
    nodes = [cpus for cpus in nodes if cpus] or [0]
    share = min(nodes) / -(-replicas // len(nodes))
    cores = machine.default_threads() // replicas if local else int(share)
    return threads or max(cores, 1), min(threads or share, int(share) or share)


def _with_full_paths(arguments: dict[str, Any]) -> dict[str, Any]:
    """A replica has another working directory."""

    def full(name: str) -> str:
        path = os.path.abspath(os.path.expanduser(name))
        is_local = os.path.isdir(path) or (os.path.isfile(path) and bool(Path(path).suffix))
        return path if is_local else name

    arguments = dict(arguments)
    # These are a Hub id or a keyword, unless there is such a folder or file.
    for key in ("model", "draft", "lora", "tokenizer"):
        if given := arguments.get(key):
            arguments[key] = [*map(full, given)] if isinstance(given, list) else full(given)
    for key in ("memory", "chat_template", "prefix_cache"):
        if given := arguments.get(key):
            arguments[key] = os.path.abspath(os.path.expanduser(given))
    return arguments
