"""The routes of OpenAI's API."""

import time
from typing import Any

from fastapi import APIRouter, Response

from draftline.server.api import openai_schema as schema
from draftline.server.api.openai import ChatAdapter, CompletionAdapter
from draftline.server.body import JsonRoute
from draftline.server.responses import Dispatcher


def routes(dispatcher: Dispatcher) -> APIRouter:
    router, started = APIRouter(), int(time.time())
    posts = APIRouter(route_class=JsonRoute)

    @posts.post("/v1/chat/completions")
    async def chat_completions(body: schema.Chat) -> Response:
        return dispatcher.respond(ChatAdapter(body, dispatcher.served_name(body.model)))

    @posts.post("/v1/completions")
    async def completions(body: schema.Completion) -> Response:
        return dispatcher.respond(CompletionAdapter(body, dispatcher.served_name(body.model)))

    @router.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model(name) for name in dispatcher.names]}

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        name = dispatcher.served_name(name)
        return {"id": name, "object": "model", "created": started, "owned_by": "draftline"}

    router.include_router(posts)
    return router
