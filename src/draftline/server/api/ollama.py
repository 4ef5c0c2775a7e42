"""The adapter for Ollama's /api/chat and /api/generate."""

import json
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from draftline.checkpoint.modelfile import OPTION_NAMES, parameters_in_force
from draftline.engine.results import Part, joined
from draftline.server.api import ollama_schema as schema
from draftline.server.api import openai_schema
from draftline.server.api.adapter import Json, check_schemas
from draftline.server.api.openai_input import conversation_of
from draftline.server.api.openai_logprobs import logprob_entry
from draftline.server.api.schema import ContentPart
from draftline.server.errors import ApiError
from draftline.server.events import (
    AnswerEvent,
    Delta,
    Finished,
    ScoredToken,
    ServiceRequest,
    TextPrompts,
    Turn,
)
from draftline.text.conversation import Conversation

_LEFT_OPEN = ("const", "enum", "allOf")  # values, and schemas that are parts of one object


def error_body(error: ApiError) -> Json:
    return {"error": error.body()["error"]["message"]}


def json_line(item: Json) -> str:
    return json.dumps(item, separators=(",", ":")) + "\n"


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


class OllamaAdapter:
    answers, end_of_stream = 1, ""

    def __init__(self, body: schema.Chat | schema.Generate, model: str) -> None:
        self._body, self._model, self.stream = body, model, body.stream
        self._start, self._calls = time.perf_counter(), 0
        self._parts, self._logprobs = list[Part](), list[ScoredToken]()

    def error(self, error: ApiError) -> Json:
        return error_body(error)

    failure = error

    def opening(self) -> list[Json]:
        return []

    def keep_alive(self) -> str:
        return json_line(self.reply())

    def request(self) -> ServiceRequest:
        body = self._body
        given = _chat_input(body) if isinstance(body, schema.Chat) else _generate_input(body)
        return ServiceRequest(
            input=given,
            options=_options(body),
            stream=body.stream,
            truncate=isinstance(body, schema.Chat) and body.truncate,
            keep_alive=body.keep_alive_seconds,
        )

    def write(self, event: AnswerEvent) -> list[Json]:
        if isinstance(event, Finished):
            return [self.reply(self._parts, self._logprobs) | self._ending(event)]
        if isinstance(event, Delta) and not self.stream:
            self._parts += event.parts
            self._logprobs += event.logprobs or ()
        elif isinstance(event, Delta) and (joined(event.parts) or event.logprobs):
            return [self.reply(event.parts, event.logprobs or ())]
        return []

    def reply(self, parts: Sequence[Part] = (), logprobs: Sequence[ScoredToken] = ()) -> Json:
        """A stream sends a call once it is whole."""
        texts, calls = {"content": "", "reasoning_content": ""}, []
        for kind, text, call in joined(parts):
            if call:
                function = {"index": self._calls, "name": call.name, "arguments": call.arguments}
                calls.append({"id": call.id, "function": function})
                self._calls += 1
            else:
                texts[kind] += text
        more = _given(thinking=texts["reasoning_content"], tool_calls=calls)
        answer: Json = {"response": texts["content"]} | more
        if isinstance(self._body, schema.Chat):
            answer = {"message": {"role": "assistant", "content": texts["content"]} | more}
        scored = [
            logprob_entry(token.token) | _given(top_logprobs=[*map(logprob_entry, token.top)])
            for token in logprobs
        ]
        head = {"model": self._model, "created_at": timestamp(time.time())}
        return head | answer | {"done": False} | _given(logprobs=scored)

    def _ending(self, event: Finished) -> Json:
        total = time.perf_counter() - self._start
        seconds = {
            "total_duration": total,
            "load_duration": total - event.first_token_seconds - event.decode_seconds,
            "prompt_eval_duration": event.first_token_seconds - event.queue_seconds,
            "eval_duration": event.decode_seconds,
        }
        return {
            "done": True,
            "done_reason": event.reason,
            **_given(context=event.token_ids),
            "prompt_eval_count": event.stats.prompt_tokens,
            "eval_count": event.stats.generated_tokens,
            **{name: max(round(value * 1e9), 1) for name, value in seconds.items()},
        }


def _given(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}


def _options(body: schema.Generation) -> Json:
    sent = body.options.model_dump(exclude_none=True)
    given = parameters_in_force(sent)
    options = {ours: given[name] for name, ours in OPTION_NAMES.items() if name in given}
    if "top_k" in sent:  # which turns off the model's own, if it is 0
        options.setdefault("top_k", None)
    if sent.get("repeat_last_n") == 0:
        options |= {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
    if options.get("top_p") == 0:
        options |= {"top_p": 1, "temperature": 0}
    options["stop"] = [*filter(None, options.get("stop", ()))]
    if body.format:
        check_schemas(body.format)
        form = {"type": "object"} if body.format == "json" else _closed(body.format)
        options["response_format"] = {"type": "json_schema", "json_schema": {"schema": form}}
    return options | ({"logprobs": body.top_logprobs} if body.logprobs else {})


def _closed(node: Any) -> Any:
    """As in Ollama, an object that lists its properties has no others, unless it says so."""
    if isinstance(node, list):
        return [*map(_closed, node)]
    if not isinstance(node, dict):
        return node
    node = {key: value if key in _LEFT_OPEN else _closed(value) for key, value in node.items()}
    lists_them = node.get("type") == "object" and node.get("properties") and "allOf" not in node
    return (
        {**node, "additionalProperties": node.get("additionalProperties", False)}
        if lists_them
        else node
    )


def _conversation(
    body: schema.Generation, messages: Sequence[schema.Message], tools: Sequence[schema.Tool] = ()
) -> Conversation:
    """By way of OpenAI's form, so that the same limits and rules apply."""

    def converted(message: schema.Message) -> openai_schema.Message:
        parts = [ContentPart(type="text", text=message.content), ContentPart(type="image")]
        return openai_schema.Message(
            role=message.role,
            content=parts if message.images else message.content,
            name=message.tool_name,
            reasoning_content=message.thinking,
            tool_calls=[*message.tool_calls],
            tool_call_id=message.tool_call_id,
        )

    effort = ("medium" if body.think else "none") if isinstance(body.think, bool) else body.think
    return conversation_of(
        openai_schema.Messages(
            messages=[*map(converted, messages)], tools=[*tools], reasoning_effort=effort
        )
    )


def _chat_input(body: schema.Chat) -> Conversation:
    return _conversation(body, body.messages, body.tools)


def _generate_input(body: schema.Generate) -> TextPrompts | Turn:
    if body.raw and (body.system or body.context):
        raise ApiError(400, "raw takes no system or context; leave them out", "raw")
    if body.raw or body.suffix:
        return TextPrompts(prompts=[body.prompt], suffix=body.suffix)
    system = [schema.Message(role="system", content=body.system)] if body.system else []
    messages = [*system, schema.Message(role="user", content=body.prompt)]
    return Turn(_conversation(body, messages), body.context)
