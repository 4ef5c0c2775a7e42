"""The API key, which a request for the model or its tokens must have before its body is read."""

import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from draftline.server.errors import ApiError
from draftline.server.responses import refusal


class AuthMiddleware:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._key = app, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        guarded = scope["type"] == "http" and scope["path"].startswith(
            ("/v1", "/tokenize", "/detokenize")
        )
        if guarded and not self._has_key(Headers(scope=scope)):
            message = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
            response = refusal(ApiError(401, message, code="invalid_api_key"), scope["path"])
            return await response(scope, receive, send)
        await self._app(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        if self._key is None:
            return True
        scheme, _, key = headers.get("authorization", "").partition(" ")
        keys = [key] * (scheme.lower() == "bearer") + headers.getlist("x-api-key")
        right = self._key.strip().encode()
        return any(hmac.compare_digest(key.strip().encode("latin-1"), right) for key in keys)
