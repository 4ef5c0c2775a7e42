"""The routes of each wire protocol, and vLLM's for tokens."""

import time
from collections.abc import Callable, Collection
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from draftline.server.api import anthropic_schema, responses_schema
from draftline.server.api import openai_schema as schema
from draftline.server.api.adapter import Adapter
from draftline.server.api.anthropic import MessagesAdapter
from draftline.server.api.openai import ChatAdapter, CompletionAdapter
from draftline.server.api.openai_input import conversation_of
from draftline.server.api.responses import ResponsesAdapter
from draftline.server.api.schema import Body
from draftline.server.body import JsonRoute
from draftline.server.catalogue import Entry
from draftline.server.errors import ApiError
from draftline.server.events import TextPrompts
from draftline.server.lanes import in_lane
from draftline.server.model_pool import ModelPool
from draftline.server.responses import Dispatcher


def routes(dispatcher: Dispatcher, embedding_models: Collection[str]) -> APIRouter:
    router, started = APIRouter(), int(time.time())
    posts, find = APIRouter(route_class=JsonRoute), dispatcher.catalogue.find

    def respond(adapter: Callable[[Any, str], Adapter], body: Body) -> Response:
        model = find(body.model)
        return dispatcher.respond(adapter(body, model.name), model)

    @posts.post("/v1/chat/completions")
    async def chat_completions(body: schema.Chat) -> Response:
        return respond(ChatAdapter, body)

    @posts.post("/v1/completions")
    async def completions(body: schema.Completion) -> Response:
        return respond(CompletionAdapter, body)

    @posts.post("/v1/responses")
    async def responses(body: responses_schema.ResponsesRequest) -> Response:
        return respond(ResponsesAdapter, body)

    @posts.post("/v1/messages")
    async def messages(body: anthropic_schema.MessagesRequest) -> Response:
        return respond(MessagesAdapter, body)

    @posts.post("/v1/messages/count_tokens")
    async def count_tokens(body: anthropic_schema.MessagesRequest) -> Response:
        model = find(body.model)
        found = await dispatcher.tokenize(await in_lane(body.conversation), model)
        return JSONResponse({"input_tokens": len(found.token_ids)})

    @posts.post("/tokenize")
    async def tokenize(body: schema.Tokenize) -> Response:
        model = find(body.model)
        if (body.prompt is None) == (not body.messages):
            raise ApiError(400, "give either prompt or messages", "prompt")
        texts = TextPrompts(prompts=[body.prompt or ""], add_special_tokens=body.add_special_tokens)
        found = await dispatcher.tokenize(
            await in_lane(conversation_of, body) if body.messages else texts, model
        )
        sizes = {"count": len(found.token_ids), "max_model_len": found.context_length}
        return JSONResponse(sizes | {"tokens": found.token_ids})

    @posts.post("/detokenize")
    async def detokenize(body: schema.Detokenize) -> Response:
        model = find(body.model)
        found = await dispatcher.tokenize(TextPrompts(prompts=[body.tokens]), model)
        return JSONResponse({"prompt": found.text})

    def listed(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": started, "owned_by": "draftline"}

    async def described(model: Entry) -> dict[str, Any]:
        if isinstance(dispatcher.service, ModelPool):  # its context is known only once it is loaded
            return listed(model.name)
        length = await dispatcher.context_length(model)
        return listed(model.name) | {"max_model_len": length}

    @router.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        models = [await described(model) for model in dispatcher.catalogue.entries()]
        return {"object": "list", "data": [*models, *map(listed, embedding_models)]}

    @router.get("/v1/models/{name:path}")
    async def one_model(name: str) -> dict[str, Any]:
        return listed(name) if name in embedding_models else await described(find(name))

    router.include_router(posts)
    return router
