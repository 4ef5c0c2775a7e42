"""OpenAI's and Ollama's routes for embeddings."""

import base64
import time
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Response
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field
from pydantic_core import to_json

from draftline.server.api.adapter import Json
from draftline.server.api.schema import Body, Items
from draftline.server.body import JsonRoute
from draftline.server.embeddings import Embedder, Embeddings
from draftline.server.errors import ApiError
from draftline.server.responses import Dispatcher

_MAX_TEXTS, _MAX_CHARACTERS = 2048, 2 << 20


def _as_texts(given: Any) -> Any:
    if isinstance(given, list) and given and isinstance(given[0], int | list):
        raise ValueError(
            "it should be text, not token ids; in LangChain, set check_embedding_ctx_length=False"
        )
    return [given] if isinstance(given, str) else given


class _Embedding(Body):
    input: Annotated[
        Items[str], Field(min_length=1, max_length=_MAX_TEXTS), BeforeValidator(_as_texts)
    ]
    dimensions: Annotated[int, Field(ge=1)] | None = None


class OpenAiEmbedding(_Embedding):
    encoding_format: Literal["float", "base64"] = "float"
    user: Any = None


class OllamaEmbed(_Embedding):
    truncate: bool = True
    keep_alive: Any = None
    options: Any = None


class OllamaEmbeddings(Body):
    prompt: str
    keep_alive: Any = None
    options: Any = None


def embedding_routes(dispatcher: Dispatcher, embedders: Mapping[str, Embedder]) -> APIRouter:
    router = APIRouter(route_class=JsonRoute)

    async def embed(
        name: str | None, texts: list[str], dimensions: int | None = None
    ) -> tuple[str, Embeddings]:
        name = name or next(iter(embedders), "")
        if not (embedder := embedders.get(name) or embedders.get(name.removesuffix(":latest"))):
            remedy = "start the server with --embedding-model NAME=ID"
            if embedders:
                remedy = f"ask for {', '.join(embedders)}, or {remedy}"
            message = f"no embedding model is served as {name!r:.200}; {remedy}"
            raise ApiError(404, message, "model", "model_not_found")
        if sum(map(len, texts)) > _MAX_CHARACTERS:
            raise ApiError(400, f"the texts have over {_MAX_CHARACTERS} characters; send fewer")
        with dispatcher.places_in_queue():
            found = await embedder.embed(texts)
        if dimensions and dimensions > (most := found.vectors.shape[1]):
            raise ApiError(400, f"{name} has {most} dimensions; ask for no more", "dimensions")
        if dimensions:
            found = found._replace(vectors=_normalised(found.vectors[:, :dimensions]))
        return name, found

    @router.post("/v1/embeddings")
    async def openai_embeddings(body: OpenAiEmbedding) -> Response:
        name, (vectors, tokens, truncated) = await embed(body.model, body.input, body.dimensions)
        is_packed = body.encoding_format == "base64"
        values = (base64.b64encode(row.tobytes()) if is_packed else row.tolist() for row in vectors)
        data = [
            {"object": "embedding", "index": index, "embedding": value}
            for index, value in enumerate(values)
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        reply = {"object": "list", "model": name, "data": data, "usage": usage}
        return _json(reply | ({"truncated_inputs": truncated} if truncated else {}))

    @router.post("/api/embed")
    async def ollama_embed(body: OllamaEmbed) -> Response:
        start = time.perf_counter_ns()
        name, (vectors, tokens, truncated) = await embed(body.model, body.input, body.dimensions)
        if truncated and not body.truncate:
            raise ApiError(400, f"input {truncated[0]} is longer than {name} reads; shorten it")
        reply = {"model": name, "embeddings": _normalised(vectors).tolist()}
        times = {"total_duration": time.perf_counter_ns() - start, "load_duration": 0}
        return _json(reply | times | {"prompt_eval_count": tokens})

    @router.post("/api/embeddings")
    async def ollama_embeddings(body: OllamaEmbeddings) -> Response:
        _, found = await embed(body.model, [body.prompt])
        return _json({"embedding": found.vectors[0].tolist()})

    return router


def _normalised(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    lengths = np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return np.asarray(vectors / lengths, np.float32)


def _json(reply: Json) -> Response:
    return Response(to_json(reply, inf_nan_mode="null"), media_type="application/json")
