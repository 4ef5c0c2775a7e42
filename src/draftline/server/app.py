"""The application: each adapter's routes, and those for operators."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from draftline.errors import DraftlineError
from draftline.server.access_log import AccessLogMiddleware
from draftline.server.api.embedding_routes import embedding_routes
from draftline.server.api.ollama_routes import ollama_routes
from draftline.server.api.routes import routes
from draftline.server.auth import AuthMiddleware
from draftline.server.catalogue import Catalogue
from draftline.server.embeddings import Embedder
from draftline.server.errors import ApiError
from draftline.server.responses import Dispatcher, refusal
from draftline.server.service import Service

_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "connect-src 'self'; img-src data:"
)


@dataclass(frozen=True)
class Settings:
    catalogue: Catalogue
    api_keys: tuple[str, ...]
    max_queue: int
    origins: tuple[str, ...] = ()
    """Those whose pages may use the API."""
    hosts: tuple[str, ...] = ()
    """The names, besides loopback's, by which a server with no key may be reached on loopback."""
    default_options: Mapping[str, Any] = field(default_factory=dict)
    max_tokens: int | None = None
    """A cap on every answer."""
    embedders: Mapping[str, Embedder] = field(default_factory=dict)


def create_app(service: Service, settings: Settings) -> FastAPI:
    app = FastAPI(title="draftline", version=version("draftline"), docs_url=None, redoc_url=None)
    app.add_middleware(AuthMiddleware, api_keys=settings.api_keys, hosts=settings.hosts)
    if settings.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
        )
    app.add_middleware(AccessLogMiddleware)
    for kind in (ApiError, DraftlineError, HTTPException):
        app.add_exception_handler(kind, _handle)
    dispatcher = Dispatcher(
        service,
        settings.catalogue,
        settings.max_queue,
        settings.default_options,
        settings.max_tokens,
    )
    for protocol in (routes, ollama_routes, embedding_routes):
        app.include_router(protocol(dispatcher, settings.embedders))
    page = Path(__file__).with_name("playground.html").read_text(encoding="utf-8")

    @app.get("/health")
    async def health() -> Response:
        alive = len(await service.loads())
        body = {"status": "ok" if alive else "unavailable", "replicas": alive}
        return JSONResponse(body, 200 if alive else 503)

    @app.get("/version")
    async def release() -> Response:
        return JSONResponse({"version": app.version})

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(
            dispatcher.metrics.render(await service.loads()), media_type=CONTENT_TYPE_LATEST
        )

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def playground(request: Request) -> Response:
        if settings.catalogue.with_store and "html" not in request.headers.get("accept", ""):
            return PlainTextResponse("Ollama is running")  # some of its clients look for the words
        return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})

    return app


async def _handle(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = refusal(ApiError(error.status_code, str(error.detail)), request.scope["path"])
        response.headers.update(error.headers or {})
        return response
    return refusal(ApiError.of(error), request.scope["path"])
