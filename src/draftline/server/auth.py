"""Decides who may use the server, and as which tenant, before a request's body is read."""

import hashlib
import hmac
import ipaddress
from collections.abc import Collection, Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from draftline.server.errors import ApiError
from draftline.server.responses import TENANT, refusal

OPEN_PATHS = frozenset({"/", "/health", "/version", "/metrics", "/openapi.json"})
"""Every other path needs an API key, if the server has one."""


class AuthMiddleware:
    def __init__(self, app: ASGIApp, api_keys: Sequence[str], hosts: Collection[str]) -> None:
        self._app, self._keys = app, {key.strip().encode() for key in api_keys}
        self._hosts = {*map(_host_name, hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] == "http" and not self._keys:
                self._check_host(scope)
            elif scope["type"] == "http" and scope["path"] not in OPEN_PATHS:
                scope[TENANT] = self._tenant(Headers(scope=scope))
        except ApiError as error:
            return await refusal(error, scope["path"])(scope, receive, send)
        await self._app(scope, receive, send)

    def _tenant(self, headers: Headers) -> str:
        """With one key the tenant is empty, so a memory file outlives a change of that key."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for sent in [bearer] * (scheme.lower() == "bearer") + headers.getlist("x-api-key"):
            key = sent.strip().encode("latin-1")
            if any(hmac.compare_digest(key, right) for right in self._keys):
                return hashlib.sha256(key).hexdigest() if len(self._keys) > 1 else ""
        message = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
        raise ApiError(401, message, code="invalid_api_key")

    def _check_host(self, scope: Scope) -> None:
        """A web page can point its own domain at loopback (DNS rebinding), and so reach a server
        that only this machine should. Its requests still name that domain as their host."""
        name, server = _host_name(Headers(scope=scope).get("host", "localhost")), scope["server"]
        if _is_loopback(server[0]) and not _is_loopback(name) and name not in self._hosts:
            message = f"the host {name!r:.100} is not allowed; use --allow-host, or an API key"
            raise ApiError(403, message, code="host_not_allowed")


def _host_name(host: str) -> str:
    """Returns `host` in lower case, with no port."""
    try:
        return urlsplit(host if "://" in host else f"//{host}").hostname or host
    except ValueError:
        return host


def _is_loopback(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name.removeprefix("::ffff:"))
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
    return address.is_loopback or address.is_unspecified
