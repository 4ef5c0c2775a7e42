"""The routes of Ollama's API, but for its embeddings."""

from collections.abc import Collection

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from pydantic_core import to_json

from draftline.errors import ModelError
from draftline.server.api import ollama_schema as schema
from draftline.server.api.adapter import Json
from draftline.server.api.ollama import OllamaAdapter, timestamp
from draftline.server.api.ollama_models import description, summary
from draftline.server.body import JsonRoute
from draftline.server.catalogue import Entry
from draftline.server.errors import ApiError
from draftline.server.lanes import in_lane
from draftline.server.model_pool import ModelPool
from draftline.server.responses import Dispatcher

API_VERSION = "0.24.0"
"""The release of Ollama whose replies these follow. Clients choose features by it."""

_NEVER = 9e9  # seconds since 1970


def ollama_routes(dispatcher: Dispatcher, embedding_models: Collection[str]) -> APIRouter:
    router, posts = APIRouter(prefix="/api"), APIRouter(route_class=JsonRoute)
    catalogue = dispatcher.catalogue
    pool = dispatcher.service if isinstance(dispatcher.service, ModelPool) else None

    def find(name: str | None) -> Entry:
        if not name:
            raise ApiError(400, "model is required", "model")
        return catalogue.find(name)

    async def respond(body: schema.Chat | schema.Generate, has_input: bool) -> Response:
        """A request with no input only loads the model, or with a keep_alive of 0 unloads it."""
        model = find(body.model)
        adapter = OllamaAdapter(body, model.name)
        if has_input:
            return dispatcher.respond(adapter, model)
        with dispatcher.places_in_queue():
            if body.keep_alive != 0:
                await dispatcher.context_length(model, body.keep_alive_seconds)
            elif pool:
                await pool.unload(model)
        reason = "unload" if body.keep_alive == 0 else "load"
        return JSONResponse(adapter.reply() | {"done": True, "done_reason": reason})

    @posts.post("/chat")
    async def chat(body: schema.Chat) -> Response:
        return await respond(body, bool(body.messages))

    @posts.post("/generate")
    async def generate(body: schema.Generate) -> Response:
        return await respond(body, bool(body.prompt or body.suffix))

    @posts.post("/show")
    async def show(body: schema.Show) -> Response:
        if (name := body.model or body.name) in embedding_models:
            return JSONResponse({"model_info": {}, "capabilities": ["embedding"]})
        try:
            with dispatcher.places_in_queue():
                facts = await in_lane(description, find(name))
        except ModelError as error:
            raise ApiError(400, str(error), "model") from error
        return Response(to_json(facts, inf_nan_mode="null"), media_type="application/json")

    @router.get("/tags")
    async def tags() -> Json:
        entries = [*catalogue.entries(), *(Entry(name, name) for name in embedding_models)]
        by_name = {entry.name: entry for entry in entries}
        return {"models": await in_lane(lambda: [*map(summary, by_name.values())])}

    def running(entry: Entry, size: int, expires: float, context_length: int) -> Json:
        facts = {key: value for key, value in summary(entry).items() if key != "modified_at"}
        memory = {"size": size or facts["size"], "size_vram": 0, "context_length": context_length}
        return facts | memory | {"expires_at": timestamp(min(expires, _NEVER))}

    @router.get("/ps")
    async def ps() -> Json:
        if not pool:
            model = catalogue.find(None)
            length = await dispatcher.context_length(model)
            return {"models": [running(model, 0, _NEVER, length)]}
        names = {entry: entry for entry in reversed(catalogue.entries())}
        return {
            "models": [
                running(
                    names.get(resident.entry, resident.entry),
                    resident.nbytes,
                    resident.expires,
                    service.context_length,
                )
                for resident in pool.loaded()
                if (service := resident.service)
            ]
        }

    @router.get("/version")
    async def version() -> Json:
        return {"version": API_VERSION}

    async def refuse() -> None:
        raise ApiError(
            405,
            "draftline only reads Ollama's store; to change it, run `ollama serve` and your "
            "command with OLLAMA_HOST set to another port",
        )

    for path in ("pull", "push", "create", "copy", "delete", "blobs/{digest}"):
        router.add_api_route(
            f"/{path}", refuse, methods=["POST", "DELETE", "HEAD"], include_in_schema=False
        )
    router.include_router(posts)
    return router
