"""Listens, serves, and on SIGTERM or Ctrl-C finishes the answers under way before it ends."""

import ipaddress
import signal
import socket
import sys

import uvicorn

from draftline.errors import UsageError
from draftline.logger import log
from draftline.server.app import Settings, create_app
from draftline.server.service import Service

_DRAIN_SECONDS = 300


def bind(host: str, port: int, *, keyed: bool) -> socket.socket:
    """Done before the model loads, so that a port that is taken shows at once."""
    listener = None
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(
            found, key=lambda entry: entry[0] != socket.AF_INET
        )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        cause = getattr(error, "strerror", error)
        raise UsageError(
            f"cannot listen on {host}, port {port} ({cause}); choose another --host or --port"
        ) from error
    if not keyed and not ipaddress.ip_address(address[0]).is_loopback:
        log.warning("warning: anyone who can reach %s can use this server; set --api-key", host)
    return listener


def serve(service: Service, settings: Settings, listener: socket.socket) -> None:
    config = uvicorn.Config(
        create_app(service, settings),
        log_level="warning",
        lifespan="off",
        timeout_keep_alive=75,  # longer than clients and load balancers keep an idle connection
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    server, (host, port, *_) = uvicorn.Server(config), listener.getsockname()
    # uvicorn raises the signal again once it has drained, and that must not kill the process.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    listener.listen(config.backlog)
    address = f"[{host}]" if ":" in host else host
    print(f"serving {settings.names[0]} at http://{address}:{port}", file=sys.stderr, flush=True)
    server.run([listener])
