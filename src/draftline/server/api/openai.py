"""The adapters for OpenAI's chat completions and completions."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, Generic, TypeVar

from draftline.engine.results import total
from draftline.server import events
from draftline.server.api import openai_schema as schema
from draftline.server.api.adapter import Json
from draftline.server.errors import ApiError, unsupported
from draftline.server.events import Delta, Finished, Opened, ScoredToken, ServiceRequest
from draftline.spec_decode.drafters.prediction import PredictionDrafter

_MIN_LOGPROB = -9999.0  # JSON has no infinity
_AS_GIVEN = {
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "speculate", "cache_salt"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "max_tokens"),
}

Body = TypeVar("Body", bound=schema.Generation)


class _Adapter(ABC, Generic[Body]):
    """A choice is written in pieces, as a stream has them. With no stream, they are joined."""

    end_of_stream = "[DONE]"
    _id_prefix: str
    _whole_object: str
    _chunk_object: str

    def __init__(self, body: Body, model: str, answers: int) -> None:
        self.body, self.stream, self.answers = body, body.stream, answers
        self._pieces: dict[int, list[Json]] = defaultdict(list)
        self._finished: dict[int, Finished] = {}
        self._head: Json = {
            "id": f"{self._id_prefix}-{secrets.token_hex(12)}",
            "object": self._chunk_object if body.stream else self._whole_object,
            "created": int(time.time()),
            "model": model,
        }
        if body.stream and body.stream_options.include_usage:
            self._head["usage"] = None

    def error(self, error: ApiError) -> Json:
        return error.body()

    def write(self, event: Opened | Delta | Finished) -> list[Json]:
        match event:
            case Opened():
                piece = self._opening(event)
            case Delta():
                piece = self._piece(event)
                if self.stream and self.body.stream_options.include_sources:
                    piece = (
                        self._blank() | piece | {"pieces": event.pieces, "sources": event.sources}
                    )
            case Finished():
                self._finished[event.index] = event
                piece = self._blank() | {"finish_reason": self._finish_reason(event)}
        chunks = []
        if piece and self.stream:
            choice = {"index": event.index, "logprobs": None, "finish_reason": None} | piece
            chunks.append(self._head | {"choices": [choice]})
        elif piece:
            self._pieces[event.index].append(piece)
        return self._conclusion(chunks) if len(self._finished) == self.answers else chunks

    def _conclusion(self, chunks: list[Json]) -> list[Json]:
        finished = [self._finished[index] for index in range(self.answers)]
        usage = {"usage": _usage(finished, self.body.n)}
        extras: Json = {"speculation": _speculation(finished)}
        if self.body.ignored:
            extras["ignored_fields"] = self.body.ignored
        if self.stream:
            usage_chunks: list[Json] = [self._head | {"choices": []} | usage]
            return [chunks[0] | extras, *usage_chunks * self.body.stream_options.include_usage]
        choices = []
        for index, pieces in sorted(self._pieces.items()):
            logprobs = _joined(piece["logprobs"] for piece in pieces if "logprobs" in piece)
            ending = {"logprobs": logprobs or None, "finish_reason": pieces[-1]["finish_reason"]}
            choices.append({"index": index} | self._whole(pieces) | ending)
        return [self._head | {"choices": choices} | usage | extras]

    def _request(
        self, input: events.Conversation | events.TextPrompts, **more: Any
    ) -> ServiceRequest:
        body = self.body
        options = body.model_dump(include=_AS_GIVEN, exclude_none=True) | more
        if options.get("top_k") in (0, -1):  # as other servers spell "off"
            options["top_k"] = None
        for name in ("seed", "max_tokens"):
            if options.get(name) == -1:  # as llama.cpp's clients spell "random" and "no limit"
                del options[name]
        if options.get("top_p") == 0:
            options |= {"top_p": 1, "temperature": 0}
        options["stop"] = [*filter(None, [body.stop] if isinstance(body.stop, str) else body.stop)]
        options["prediction"] = body.prediction and schema.text_of(body.prediction.content)
        options["response_format"] = body.response_format
        return ServiceRequest(
            input=input,
            options=options,
            n=body.n,
            stream=body.stream,
            every_pass=body.stream_options.include_sources,
        )

    def _finish_reason(self, event: Finished) -> str:
        return event.reason

    @abstractmethod
    def _blank(self) -> Json:
        """A piece with no text."""

    @abstractmethod
    def _opening(self, event: Opened) -> Json: ...

    @abstractmethod
    def _piece(self, delta: Delta) -> Json:
        """Empty if there is nothing to send."""

    @abstractmethod
    def _whole(self, pieces: Sequence[Json]) -> Json: ...


class ChatAdapter(_Adapter[schema.Chat]):
    _id_prefix, _whole_object, _chunk_object = (
        "chatcmpl",
        "chat.completion",
        "chat.completion.chunk",
    )

    def __init__(self, body: schema.Chat, model: str) -> None:
        super().__init__(body, model, body.n)
        self._calls = Counter[int]()

    def request(self) -> ServiceRequest:
        body, choice = self.body, self.body.tool_choice
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs; set that to true", "top_logprobs")
        _check_size([body.response_format, *(tool.function.parameters for tool in body.tools)])
        conversation = events.Conversation(
            messages=list(map(_message, body.messages)),
            functions=[events.Function(**tool.function.model_dump()) for tool in body.tools],
            tool_choice="required" if isinstance(choice, schema.Tool) else choice,
            required_function=choice.function.name if isinstance(choice, schema.Tool) else None,
            parallel_tool_calls=body.parallel_tool_calls,
            template_variables=body.chat_template_kwargs,
        )
        more = {"logprobs": body.top_logprobs if body.logprobs else None}
        if body.max_completion_tokens is not None:
            more["max_tokens"] = body.max_completion_tokens
        return self._request(conversation, **more)

    def _blank(self) -> Json:
        return {"delta": {}}

    def _opening(self, event: Opened) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def _piece(self, delta: Delta) -> Json:
        message: Json = {}
        for kind, text, name in delta.parts:
            if kind == "call":
                call = {"index": self._calls[delta.index], "id": f"call_{secrets.token_hex(12)}"}
                call |= {"type": "function", "function": {"name": name, "arguments": text}}
                message.setdefault("tool_calls", []).append(call)
                self._calls[delta.index] += 1
            else:
                message[kind] = message.get(kind, "") + text
        if delta.logprobs is None:
            return {"delta": message} if message else {}
        entries = [
            _logprob_entry(token.data, token.logprob)
            | {"top_logprobs": [_logprob_entry(*top) for top in token.top]}
            for token in delta.logprobs
        ]
        return {"delta": message, "logprobs": {"content": entries, "refusal": None}}

    def _finish_reason(self, event: Finished) -> str:
        return "tool_calls" if self._calls[event.index] and event.reason == "stop" else event.reason

    def _whole(self, pieces: Sequence[Json]) -> Json:
        message: Json = _joined(piece["delta"] for piece in pieces) | {"refusal": None}
        for call in message.get("tool_calls", ()):
            del call["index"]
        if "tool_calls" in message and not message["content"]:
            message["content"] = None
        return {"message": message}


class CompletionAdapter(_Adapter[schema.Completion]):
    _id_prefix, _whole_object, _chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: schema.Completion, model: str) -> None:
        super().__init__(body, model, body.n * len(body.prompts))

    def request(self) -> ServiceRequest:
        body = self.body
        if body.best_of not in (None, 1, body.n):
            raise unsupported("best_of")
        if body.echo and (body.logprobs is not None or body.suffix):
            raise unsupported("echo", "it cannot be combined with logprobs or suffix")
        _check_size(body.response_format)
        prompts = events.TextPrompts(prompts=body.prompts, suffix=body.suffix, echo=body.echo)
        max_tokens = 16 if body.max_tokens is None else body.max_tokens
        return self._request(prompts, max_tokens=max_tokens, logprobs=body.logprobs)

    def _blank(self) -> Json:
        return {"text": ""}

    def _opening(self, event: Opened) -> Json:
        return {"text": event.echo} if event.echo else {}

    def _piece(self, delta: Delta) -> Json:
        text = "".join(part.text for part in delta.parts)
        if delta.logprobs is None:
            return {"text": text} if text else {}
        logprobs = {
            "tokens": [_shown(token.data) for token in delta.logprobs],
            "token_logprobs": [max(token.logprob, _MIN_LOGPROB) for token in delta.logprobs],
            "top_logprobs": list(map(_top_by_text, delta.logprobs)),
            "text_offset": [token.offset for token in delta.logprobs],
        }
        return {"text": text, "logprobs": logprobs}

    def _whole(self, pieces: Sequence[Json]) -> Json:
        return {"text": "".join(piece["text"] for piece in pieces)}


def _message(message: schema.Message) -> Json:
    role = "system" if message.role == "developer" else message.role
    more = message.model_dump(
        include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True
    )
    if message.tool_calls:
        more["tool_calls"] = [call.model_dump() for call in message.tool_calls]
    return {"role": role, "content": schema.text_of(message.content)} | more


def _check_size(schemas: object) -> None:
    sizes = accumulate(map(len, json.JSONEncoder().iterencode(schemas)))
    if any(size > schema.MAX_SCHEMA_BYTES for size in sizes):
        raise ApiError(400, f"the schemas take over {schema.MAX_SCHEMA_BYTES} bytes; shorten them")


def _logprob_entry(data: bytes, logprob: float) -> Json:
    return {"token": _shown(data), "logprob": max(logprob, _MIN_LOGPROB), "bytes": list(data)}


def _top_by_text(token: ScoredToken) -> Json:
    pairs = (*token.top, (token.data, token.logprob))
    return {_shown(data): max(logprob, _MIN_LOGPROB) for data, logprob in pairs}


def _shown(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def _joined(pieces: Iterable[Json]) -> Json:
    """Text and lists are run together, key by key."""
    whole: Json = {}
    for piece in pieces:
        for key, value in piece.items():
            if whole.get(key) is None:
                whole[key] = value
            else:
                whole[key] += value
    return whole


def _usage(answers: Sequence[Finished], n: int) -> Json:
    """A prompt counts once however many choices it has."""
    prompts = total([answer.stats for answer in answers[::n]])
    generated = sum(answer.stats.generated_tokens for answer in answers)
    drafted, accepted = _by_drafter(answers).get(PredictionDrafter.name, (0, 0))
    return {
        "prompt_tokens": prompts.prompt_tokens,
        "completion_tokens": generated,
        "total_tokens": prompts.prompt_tokens + generated,
        "prompt_tokens_details": {"cached_tokens": prompts.cached_tokens},
        "completion_tokens_details": {
            "accepted_prediction_tokens": accepted,
            "rejected_prediction_tokens": drafted - accepted,
        },
    }


def _speculation(answers: Sequence[Finished]) -> Json:
    stats = total([answer.stats for answer in answers])
    names = ("target_passes", "drafted_tokens", "accepted_tokens", "acceptance", "tokens_per_pass")
    figures = {name: getattr(stats, name) for name in (*names, "tokens_per_second")}
    figures["by_drafter"] = {
        name: {"drafted_tokens": drafted, "accepted_tokens": accepted}
        for name, (drafted, accepted) in _by_drafter(answers).items()
    }
    return figures


def _by_drafter(answers: Sequence[Finished]) -> dict[str, tuple[int, int]]:
    drafted, accepted = Counter[str](), Counter[str]()
    for answer in answers:
        for (name, depth), count in answer.drafted.items():
            drafted[name] += count
            accepted[name] += answer.accepted[name, depth]
    return {name: (count, accepted[name]) for name, count in drafted.items()}
