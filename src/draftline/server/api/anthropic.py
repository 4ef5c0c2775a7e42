"""The adapter for Anthropic's Messages API."""

import secrets

from draftline.server.api.adapter import Json, server_sent
from draftline.server.api.anthropic_schema import MessagesRequest
from draftline.server.api.blocks import Block, BlockAdapter
from draftline.server.errors import ApiError
from draftline.server.events import Finished, Opened, ServiceRequest

_ERRORS = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}
_ERRORS |= {429: "rate_limit_error", 500: "api_error", 503: "overloaded_error"}
_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning_content": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


def error_body(error: ApiError) -> Json:
    message = error.body()["error"]["message"]
    if error.code == "context_length_exceeded":  # clients shorten their history on these words
        message = f"prompt is too long: {message}"
    kind = _ERRORS.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


class MessagesAdapter(BlockAdapter):
    def __init__(self, body: MessagesRequest, model: str) -> None:
        super().__init__(body.stream)
        self._body = body
        self._head: Json = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }
        if body.ignored:
            self._head["ignored_fields"] = body.ignored

    def request(self) -> ServiceRequest:
        body, names = (
            self._body,
            {"max_tokens", "temperature", "top_p", "top_k", "seed", "speculate", "cache_salt"},
        )
        options = body.model_dump(include=names, exclude_none=True)
        if options.get("top_k") in (0, -1):  # as clients spell "off"
            options["top_k"] = None
        if body.thinking and body.thinking.type == "enabled":
            options["thinking_token_budget"] = body.thinking.budget_tokens
        options["stop"] = [*filter(None, body.stop_sequences)]
        if (schema := body.answer_schema()) is not None:
            strict = {"schema": schema, "strict": True}
            options["response_format"] = {"type": "json_schema", "json_schema": strict}
        return ServiceRequest(input=body.conversation(), options=options, stream=body.stream)

    def error(self, error: ApiError) -> Json:
        return error_body(error)

    failure = error

    def opening(self) -> list[Json]:
        return []

    def keep_alive(self) -> str:
        return server_sent({"type": "ping"})

    def _opened(self, event: Opened) -> list[Json]:
        usage = _usage(event.prompt_tokens, event.cached_tokens, 1)
        return [{"type": "message_start", "message": self._head | {"usage": usage}}]

    def _block_opened(self, block: Block) -> list[Json]:
        content = _content(block, "")
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def _block_delta(self, block: Block, text: str) -> list[Json]:
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: text}
        return [{"type": "content_block_delta", "index": block.index, "delta": delta}]

    def _block_closed(self, block: Block) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def _finished(self, event: Finished) -> list[Json]:
        whole = self._whole(event)
        delta = {key: whole[key] for key in ("stop_reason", "stop_sequence")}
        return [
            {"type": "message_delta", "delta": delta, "usage": whole["usage"]},
            {"type": "message_stop"},
        ]

    def _whole(self, event: Finished) -> Json:
        stats, reason = event.stats, "stop_sequence" if event.stop_string else "end_turn"
        if event.reason == "length":
            reason = "max_tokens"
        elif any(block.call and block.is_whole for block in self._blocks):
            reason = "tool_use"
        return self._head | {
            "content": [_content(block, block.text) for block in self._blocks],
            "stop_reason": reason,
            "stop_sequence": event.stop_string,
            "usage": _usage(stats.prompt_tokens, stats.cached_tokens, stats.generated_tokens),
        }


def _content(block: Block, text: str) -> Json:
    if call := block.call:
        return {
            "type": "tool_use",
            "id": call.id,
            "name": call.name,
            "input": call.arguments,
        }
    if block.kind == "content":
        return {"type": "text", "text": text}
    return {"type": "thinking", "thinking": text, "signature": ""}


def _usage(prompt: int, cached: int, generated: int) -> Json:
    """Here the input's tokens do not include those from the cache."""
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": generated,
    }
