"""Listens, serves, and on SIGTERM, Ctrl-C or Ctrl-Break first finishes the answers under way."""

import asyncio
import ipaddress
import signal
import socket
import sys
from typing import Any

import uvicorn
from uvicorn.protocols.http.auto import AutoHTTPProtocol
from uvicorn.server import HANDLED_SIGNALS

from draftline.errors import UsageError
from draftline.logger import log
from draftline.server.app import Settings, create_app
from draftline.server.service import Service
from draftline.terminal import printable_line

OLLAMA_PORT = 11434
STALL_SECONDS = 30
"""A connection that has taken none of its output for this long is closed."""

_DRAIN_SECONDS = 300
_CLIENT_LEFT = 64, 1236, 10053, 10054  # Windows' codes for a reset or aborted connection


class _Connection(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """Drops a client that has stopped reading. The application sees a disconnect, and frees its
    place. ASGI has no way to do this, and a graceful close would wait for the client to read."""

    _timer: asyncio.TimerHandle | None = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_timer()

    def resume_writing(self) -> None:
        self._stop_timer()
        super().resume_writing()

    def connection_lost(self, error: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(error)

    def _start_timer(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        self._timer = self.loop.call_later(STALL_SECONDS, self._check_progress, unsent)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _check_progress(self, unsent: int) -> None:
        if self.transport.get_write_buffer_size() < unsent:
            self._start_timer()
        else:
            self.transport.abort()


if sys.platform == "win32":

    class _Proactor(asyncio.IocpProactor):
        """Python's own stops listening for good if a client resets before it has been accepted."""

        def accept(self, listener: socket.socket) -> "asyncio.Future[Any]":
            async def until_one_stays() -> Any:
                while True:
                    try:
                        return await asyncio.IocpProactor.accept(self, listener)
                    except OSError as error:
                        if error.winerror not in _CLIENT_LEFT:
                            raise

            return asyncio.ensure_future(until_one_stays())


def bind(host: str, port: int, *, keyed: bool) -> socket.socket:
    """Done before the model loads, so that a port that is taken shows at once."""
    listener = None
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(
            found, key=lambda entry: entry[0] != socket.AF_INET
        )
        listener = socket.socket(family, kind, protocol)
        if sys.platform != "win32":  # there it would let two servers listen on one port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        cause = getattr(error, "strerror", error)
        remedy = f"{'stop Ollama, or ' * (port == OLLAMA_PORT)}choose another --host or --port"
        raise UsageError(f"cannot listen on {host}, port {port} ({cause}); {remedy}") from error
    if not keyed and not ipaddress.ip_address(address[0]).is_loopback:
        log.warning("warning: anyone who can reach %s can use this server; set --api-key", host)
    return listener


def serve(service: Service, settings: Settings, listener: socket.socket) -> None:
    config = uvicorn.Config(
        create_app(service, settings),
        http=_Connection,
        log_level="warning",
        lifespan="off",
        timeout_keep_alive=75,  # longer than clients and load balancers keep an idle connection
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    server, (host, port, *_) = uvicorn.Server(config), listener.getsockname()
    # uvicorn raises the signal again once it has drained, and that must not kill the process.
    for number in set(HANDLED_SIGNALS) - {signal.SIGINT}:
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    listener.listen(config.backlog)
    address = f"[{host}]" if ":" in host else host
    first, *others = dict.fromkeys(settings.catalogue.entries()) or [None]
    served = f"{len(others) + 1} models" if others else first.name if first else "an empty store"
    print(
        f"serving {printable_line(served)} at http://{address}:{port}", file=sys.stderr, flush=True
    )
    if sys.platform == "win32":
        with asyncio.Runner(loop_factory=lambda: asyncio.ProactorEventLoop(_Proactor())) as runner:
            runner.run(server.serve([listener]))
    else:
        server.run([listener])
