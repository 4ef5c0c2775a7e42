"""The routes of each wire protocol, and vLLM's for tokens."""

import time
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from draftline.server.api import anthropic_schema, responses_schema
from draftline.server.api import openai_schema as schema
from draftline.server.api.anthropic import MessagesAdapter
from draftline.server.api.openai import ChatAdapter, CompletionAdapter
from draftline.server.api.openai_input import conversation_of
from draftline.server.api.responses import ResponsesAdapter
from draftline.server.body import JsonRoute
from draftline.server.errors import ApiError
from draftline.server.events import TextPrompts
from draftline.server.lanes import in_lane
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

    @posts.post("/v1/responses")
    async def responses(body: responses_schema.ResponsesRequest) -> Response:
        return dispatcher.respond(ResponsesAdapter(body, dispatcher.served_name(body.model)))

    @posts.post("/v1/messages")
    async def messages(body: anthropic_schema.MessagesRequest) -> Response:
        return dispatcher.respond(MessagesAdapter(body, dispatcher.served_name(body.model)))

    @posts.post("/v1/messages/count_tokens")
    async def count_tokens(body: anthropic_schema.MessagesRequest) -> Response:
        dispatcher.served_name(body.model)
        found = await dispatcher.tokenize(await in_lane(body.conversation))
        return JSONResponse({"input_tokens": len(found.token_ids)})

    @posts.post("/tokenize")
    async def tokenize(body: schema.Tokenize) -> Response:
        dispatcher.served_name(body.model)
        if (body.prompt is None) == (not body.messages):
            raise ApiError(400, "give either prompt or messages", "prompt")
        texts = TextPrompts(prompts=[body.prompt or ""], add_special_tokens=body.add_special_tokens)
        found = await dispatcher.tokenize(
            await in_lane(conversation_of, body) if body.messages else texts
        )
        sizes = {"count": len(found.token_ids), "max_model_len": found.context_length}
        return JSONResponse(sizes | {"tokens": found.token_ids})

    @posts.post("/detokenize")
    async def detokenize(body: schema.Detokenize) -> Response:
        dispatcher.served_name(body.model)
        found = await dispatcher.tokenize(TextPrompts(prompts=[body.tokens]))
        return JSONResponse({"prompt": found.text})

    @router.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model(name) for name in dispatcher.names]}

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        name = dispatcher.served_name(name)
        length = (await dispatcher.tokenize(TextPrompts(prompts=[""]))).context_length
        usual = {"object": "model", "created": started, "owned_by": "draftline"}
        return {"id": name} | usual | {"max_model_len": length}

    router.include_router(posts)
    return router
