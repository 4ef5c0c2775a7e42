"""Runs the rows of an OpenAI Batch API file. A body is validated and answered as by the server."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from draftline.batch.rows import Answer, Answers
from draftline.engine.request import Request
from draftline.engine.results import Chunk
from draftline.engine.streams import chunks_as_completed
from draftline.errors import UsageError
from draftline.prompts.rows import Prompt
from draftline.runtime import Runtime
from draftline.server import preparation
from draftline.server.api import openai_schema as schema
from draftline.server.api.adapter import Adapter, Json, check_answers
from draftline.server.api.openai import ChatAdapter, CompletionAdapter
from draftline.server.errors import ApiError


@dataclass(eq=False)
class _Row:
    key: str
    adapter: Adapter
    choices: list[preparation.Answer]
    results: dict[int, list[Chunk] | Exception] = field(default_factory=dict)

    def answer(self) -> Answer | Exception:
        written: list[Json] = []
        for index, choice in enumerate(self.choices):
            if isinstance(result := self.results[index], Exception):
                return result
            written = [
                reply
                for event in choice.whole(index, result)
                for reply in self.adapter.write(event)
            ]
        (body,), name = written, secrets.token_hex(12)
        response = {"status_code": 200, "request_id": f"req_{name}", "body": body}
        fields = {"id": f"batch_req_{name}", "response": response, "error": None}
        return Answer(fields, body["usage"]["completion_tokens"])


def answer(
    runtime: Runtime, rows: Mapping[str, Prompt], options: Mapping[str, Any], *, concurrency: int
) -> Answers:
    """`options` stand in for what a body leaves out."""
    preparer, refused = preparation.Preparer(runtime), list[tuple[str, Exception]]()

    def requests() -> Iterator[tuple[tuple[_Row, int], Request]]:
        for key, prompt in rows.items():
            try:
                adapter = _adapter(prompt.record, options, runtime.target.checkpoint.name)
                check_answers(adapter)
                row = _Row(key, adapter, preparer.answers(adapter.request()))
            except (ApiError, UsageError) as error:
                refused.append((key, UsageError(ApiError.of(error).message)))
                continue
            yield from (((row, index), choice.request) for index, choice in enumerate(row.choices))

    with closing(chunks_as_completed(runtime.scheduler, requests(), concurrency)) as results:
        for (row, index), result in results:
            while refused:
                yield refused.pop(0)
            row.results[index] = result
            if len(row.results) == len(row.choices):
                yield row.key, row.answer()
    yield from refused


def _adapter(record: Mapping[str, Any], options: Mapping[str, Any], model: str) -> Adapter:
    given = {name: value for name, value in record["body"].items() if value is not None}
    defaults = _as_body(options)
    if "max_completion_tokens" in given:
        defaults.pop("max_tokens", None)
    if given.get("stream"):
        raise UsageError("a row of a batch cannot be streamed; leave out stream")
    if record.get("method", "POST") != "POST":
        raise UsageError(f"method must be POST, not {record['method']!r:.60}")
    match record.get("url", "/v1/chat/completions"):
        case "/v1/chat/completions":
            return ChatAdapter(schema.Chat.of(defaults | given), model)
        case "/v1/completions":
            return CompletionAdapter(schema.Completion.of(defaults | given), model)
        case url:
            raise UsageError(f"url is {url!r:.60}; use /v1/chat/completions or /v1/completions")


def _as_body(options: Mapping[str, Any]) -> dict[str, Any]:
    body = dict(options)
    body["logit_bias"] = {str(token): bias for token, bias in body.get("logit_bias", {}).items()}
    if "prediction" in body:
        body["prediction"] = {"type": "content", "content": body["prediction"]}
    return body
