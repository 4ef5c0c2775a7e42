"""The application: each adapter's routes, and those for operators."""

from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from draftline.server.api import openai
from draftline.server.auth import AuthMiddleware
from draftline.server.errors import ApiError, unsupported
from draftline.server.responses import Dispatcher, error_response
from draftline.server.service import Service

_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "connect-src 'self'; img-src data:"
)


@dataclass(frozen=True)
class Settings:
    names: tuple[str, ...]
    api_key: str | None
    max_queue: int


def create_app(service: Service, settings: Settings) -> FastAPI:
    app = FastAPI(title="draftline", version=version("draftline"), docs_url=None, redoc_url=None)
    app.add_middleware(AuthMiddleware, api_key=settings.api_key)
    for kind in (ApiError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _handle)
    dispatcher = Dispatcher(service, settings.names, settings.max_queue)
    app.include_router(openai.routes(dispatcher))
    page = Path(__file__).with_name("playground.html").read_text(encoding="utf-8")

    @app.get("/health")
    async def health() -> Response:
        alive = len(await service.loads())
        body = {"status": "ok" if alive else "unavailable", "replicas": alive}
        return JSONResponse(body, 200 if alive else 503)

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(
            dispatcher.metrics.render(await service.loads()), media_type=CONTENT_TYPE_LATEST
        )

    @app.get("/", include_in_schema=False)
    async def playground() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})

    return app


async def _handle(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = error_response(ApiError(error.status_code, str(error.detail)))
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, RequestValidationError):
        return error_response(_first_fault(error))
    return error_response(ApiError.of(error))


def _first_fault(error: RequestValidationError) -> ApiError:
    """Of the ways that a value fails to be one of several types, the deepest is the telling one."""
    faults = error.errors()
    same_field = [fault for fault in faults if fault["loc"][:2] == faults[0]["loc"][:2]]
    fault = max(
        same_field, key=lambda fault: (len(fault["loc"]), not fault["type"].endswith("_type"))
    )
    # The location also names the branches of unions, which mean nothing to a client.
    steps = [step for step in map(str, fault["loc"][1:]) if step.isdecimal() or _is_field(step)]
    param = ".".join(steps or map(str, fault["loc"][1:2]))[:200]
    if fault["type"] == "extra_forbidden":
        return unsupported(".".join(map(str, fault["loc"][1:]))[:200])
    return ApiError(400, f"{param} is not valid: {fault['msg']}", param)


def _is_field(step: str) -> bool:
    return step.isidentifier() and step.islower() and step not in ("str", "int")
