"""The adapter for OpenAI's Responses API. Nothing is stored, so a request has all its history."""

import json
import re
import secrets
import time
from itertools import count

from draftline.server.api.adapter import Json, server_sent
from draftline.server.api.blocks import Block, BlockAdapter
from draftline.server.api.responses_schema import ResponsesRequest, ResponsesTool
from draftline.server.errors import ApiError
from draftline.server.events import AnswerEvent, Finished, Opened, ServiceRequest
from draftline.text.formats.values import as_text

# For each type of item: the name of the events for its text, and that text's key.
_TEXTS = {
    "reasoning": ("reasoning_text", "text"),
    "message": ("output_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


class _CustomInput:
    """Takes the text of a custom tool's input out of the JSON of its arguments, as that arrives."""

    _OPENING, _IN_STRING = '{"input": "', re.compile(r'(?:[^"\\]+|\\.)*')

    def __init__(self) -> None:
        self._start, self._is_over = "", False

    def push(self, piece: str) -> str:
        missing = len(self._OPENING) - len(self._start)
        self._start, piece = self._start + piece[:missing], piece[missing:]
        if self._is_over or self._start != self._OPENING:
            return ""
        text = self._IN_STRING.findall(piece)[0]
        self._is_over = text != piece
        return str(json.loads(f'"{text}"'))


class ResponsesAdapter(BlockAdapter):
    def __init__(self, body: ResponsesRequest, model: str) -> None:
        super().__init__(body.stream)
        self._body, self._numbers, self._input = body, count(), _CustomInput()
        echoed = {
            "instructions",
            "max_output_tokens",
            "temperature",
            "top_p",
            "tool_choice",
            "parallel_tool_calls",
        }
        self._head: Json = body.model_dump(include=echoed) | {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "tools": [tool.model_dump(exclude_unset=True) for tool in body.tools],
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        if body.ignored:
            self._head["ignored_fields"] = body.ignored

    def request(self) -> ServiceRequest:
        body, names = self._body, {"temperature", "top_p", "seed", "speculate", "cache_salt"}
        options = body.model_dump(include=names | {"thinking_token_budget"}, exclude_none=True)
        if body.max_output_tokens is not None:
            options["max_tokens"] = body.max_output_tokens
        options["response_format"] = body.response_format()
        return ServiceRequest(input=body.conversation(), options=options, stream=body.stream)

    def error(self, error: ApiError) -> Json:
        return error.body()

    def failure(self, error: ApiError) -> Json:
        cause = {"code": "server_error", "message": error.body()["error"]["message"]}
        response = self._head | {"status": "failed", "error": cause}
        return self._numbered({"type": "response.failed", "response": response})

    def write(self, event: AnswerEvent) -> list[Json]:
        written = super().write(event)
        return [*map(self._numbered, written)] if self.stream else written

    def _numbered(self, event: Json) -> Json:
        return event | {"sequence_number": next(self._numbers)}

    def opening(self) -> list[Json]:
        return [self._status("created"), self._status("in_progress")]

    def keep_alive(self) -> str:
        """An event and not a comment, since Codex times out on the gap between events."""
        return server_sent(self._status("in_progress"))

    def _status(self, name: str) -> Json:
        return self._numbered({"type": f"response.{name}", "response": self._head})

    def _opened(self, event: Opened) -> list[Json]:
        return []

    def _block_opened(self, block: Block) -> list[Json]:
        item, self._input = self._item(block, ""), _CustomInput()
        events = [self._item_event("added", block, item | {"status": "in_progress"})]
        if parts := item.get("content"):
            events[0]["item"]["content"] = []
            events.append(self._text_event("content_part.added", block, item, part=parts[0]))
        return events

    def _block_delta(self, block: Block, text: str) -> list[Json]:
        item = self._item(block, text)
        text = self._input.push(text) if item["type"] == "custom_tool_call" else text
        name, _ = _TEXTS[item["type"]]
        return [self._text_event(f"{name}.delta", block, item, delta=text)] if text else []

    def _block_closed(self, block: Block) -> list[Json]:
        item = self._item(block, text := block.text)
        name, key = _TEXTS[item["type"]]
        named = {"name": item["name"]} if block.call else {}
        events = [
            self._text_event(f"{name}.done", block, item, **{key: item.get(key, text)}, **named)
        ]
        if parts := item.get("content"):
            events.append(self._text_event("content_part.done", block, item, part=parts[0]))
        return [*events, self._item_event("done", block, item)]

    def _finished(self, event: Finished) -> list[Json]:
        response = self._whole(event)
        return [{"type": f"response.{response['status']}", "response": response}]

    def _whole(self, event: Finished) -> Json:
        stats, is_cut = event.stats, event.reason == "length"
        return self._head | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block, block.text) for block in self._blocks],
            "usage": {
                "input_tokens": stats.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": stats.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": stats.generated_tokens,
                "output_tokens_details": {"reasoning_tokens": event.reasoning_tokens},
                "total_tokens": stats.prompt_tokens + stats.generated_tokens,
            },
        }

    def _item(self, block: Block, text: str) -> Json:
        fields: Json
        if call := block.call:
            unlisted = "", ResponsesTool(type="function", name=call.name)
            namespace, tool = self._body.callables.get(call.name, unlisted)
            fields = {"call_id": call.id, "name": tool.name} | (
                {"namespace": namespace} if namespace else {}
            )
            if tool.type == "custom":
                given = as_text(call.arguments.get("input", call.arguments or ""))
                prefix, fields = "ctc", fields | {"type": "custom_tool_call", "input": given}
            else:
                prefix, fields = "fc", fields | {"type": "function_call", "arguments": text}
        elif block.kind == "content":
            part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
            prefix, fields = "msg", {"type": "message", "role": "assistant", "content": [part]}
        else:
            part = {"type": "reasoning_text", "text": text}
            prefix, fields = "rs", {"type": "reasoning", "summary": [], "content": [part]}
        status = "completed" if block.is_whole else "incomplete"
        return {"id": f"{prefix}_{block.id}", "status": status} | fields

    def _item_event(self, stage: str, block: Block, item: Json) -> Json:
        return {"type": f"response.output_item.{stage}", "output_index": block.index, "item": item}

    def _text_event(self, event: str, block: Block, item: Json, /, **fields: object) -> Json:
        place: Json = {"item_id": item["id"], "output_index": block.index}
        if not block.call:
            place["content_index"] = 0
        if event.startswith("output_text"):
            place["logprobs"] = []
        return {"type": f"response.{event}"} | place | fields
