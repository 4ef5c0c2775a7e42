"""The adapters for OpenAI's chat completions and completions."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Generic, TypeVar

from draftline.engine.results import ToolCall, total
from draftline.server import events
from draftline.server.api import openai_schema as schema
from draftline.server.api.adapter import (
    Json,
)
from draftline.server.api.openai_input import conversation_of, structure_of
from draftline.server.api.openai_logprobs import (
    as_vllm_scores_prompts,
    logprob_entry,
    text_logprobs,
)
from draftline.server.errors import ApiError, unsupported
from draftline.server.events import (
    AnswerEvent,
    Delta,
    Finished,
    Opened,
    Prefilling,
    ServiceRequest,
)
from draftline.spec_decode.drafters.prediction import PredictionDrafter
from draftline.text.conversation import Conversation
from draftline.text.formats.values import to_json

_AS_GIVEN = {
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "speculate", "cache_salt"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "max_tokens"),
    *("ignore_eos", "min_tokens", "stop_token_ids", "skip_special_tokens", "prompt_logprobs"),
}

Body = TypeVar("Body", bound=schema.Generation)


class _Adapter(ABC, Generic[Body]):
    """A choice is written in pieces, as a stream has them. With no stream, they are joined."""

    end_of_stream = "data: [DONE]\n\n"
    _id_prefix: str
    _whole_object: str
    _chunk_object: str

    def __init__(self, body: Body, model: str, answers: int) -> None:
        self.body, self.stream, self.answers = body, body.stream, answers
        self._pieces: dict[int, list[Json]] = defaultdict(list)
        self._prompt_logprobs: dict[int, Json] = {}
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

    failure = error

    def opening(self) -> list[Json]:
        return []

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def write(self, event: AnswerEvent) -> list[Json]:
        match event:
            case Prefilling():
                return [self._progress_chunk(event)]
            case Opened():
                if self.body.prompt_logprobs is not None:
                    self._prompt_logprobs[event.index] = as_vllm_scores_prompts(event)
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

    def _progress_chunk(self, event: Prefilling) -> Json:
        """As in llama.cpp's server, except that the role is left to the answer's first chunk."""
        total, cached, processed, seconds = event.progress
        progress = {"total": total, "cache": cached, "processed": processed}
        choice = {"index": event.index, "logprobs": None, "finish_reason": None} | self._blank()
        progress["time_ms"] = round(1000 * seconds)
        return self._head | {"choices": [choice], "prompt_progress": progress}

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
            choices[-1] |= self._prompt_logprobs.get(index, {})
        extras |= self._prompt_logprobs.get(0, {}) if isinstance(self.body, schema.Chat) else {}
        return [self._head | {"choices": choices} | usage | extras]

    def _request(self, input: Conversation | events.TextPrompts, **more: Any) -> ServiceRequest:
        body = self.body
        options = body.model_dump(include=_AS_GIVEN, exclude_none=True) | more
        if body.n_predict is not None:  # it comes first in llama.cpp too
            options["max_tokens"] = body.n_predict
        if body.repeat_penalty is not None:
            options["repetition_penalty"] = body.repeat_penalty
        if options.get("top_k") in (0, -1):  # as other servers spell "off"
            options["top_k"] = None
        for name in ("seed", "max_tokens"):
            if options.get(name) == -1:  # as llama.cpp's clients spell "random" and "no limit"
                del options[name]
        if options.get("top_p") == 0:
            options |= {"top_p": 1, "temperature": 0}
        options["stop"] = [*filter(None, [body.stop] if isinstance(body.stop, str) else body.stop)]
        options["prediction"] = body.prediction and schema.text_of(body.prediction.content, "")
        options |= structure_of(body)
        if body.stream and body.prompt_logprobs is not None:
            raise unsupported("prompt_logprobs", "it cannot be streamed, so leave out stream")
        return ServiceRequest(
            input=input,
            options=options,
            n=body.n,
            stream=body.stream,
            every_pass=body.stream_options.include_sources,
            reports_progress=body.stream and body.return_progress,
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
        self._started_calls, self._whole_calls = Counter[int](), Counter[int]()  # by choice

    def request(self) -> ServiceRequest:
        body = self.body
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs; set that to true", "top_logprobs")
        conversation = conversation_of(body)
        more = {"logprobs": body.top_logprobs if body.logprobs else None}
        more["thinking_token_budget"] = body.thinking_token_budget
        if body.max_completion_tokens is not None:
            more["max_tokens"] = body.max_completion_tokens
        return self._request(conversation, **more)

    def _blank(self) -> Json:
        return {"delta": {}}

    def _opening(self, event: Opened) -> Json:
        scored: Json = {"logprobs": {"content": [], "refusal": None}} if self.body.logprobs else {}
        return {"delta": {"role": "assistant", "content": ""}} | ({} if self.stream else scored)

    def _piece(self, delta: Delta) -> Json:
        message: Json = {}
        for kind, text, call in delta.parts:
            if kind in ("content", "reasoning_content"):
                message[kind] = message.get(kind, "") + text
            elif kind == "unclosed" and not self.stream:
                for earlier in (message, *(piece["delta"] for piece in self._pieces[delta.index])):
                    earlier.pop("reasoning_content", None)
            elif kind == "call" and call:
                self._whole_calls[delta.index] += 1
                if not self.stream:
                    message.setdefault("tool_calls", []).append(
                        _call(call, to_json(call.arguments))
                    )
            elif self.stream and kind in ("call_start", "arguments"):
                self._stream_call(message.setdefault("tool_calls", []), delta.index, call, text)
        if not delta.logprobs:
            return {"delta": message} if message else {}
        entries = [
            logprob_entry(token.token) | {"top_logprobs": [*map(logprob_entry, token.top)]}
            for token in delta.logprobs
        ]
        return {"delta": message, "logprobs": {"content": entries, "refusal": None}}

    def _stream_call(
        self, entries: list[Json], choice: int, call: ToolCall | None, text: str
    ) -> None:
        """Adds the start of a `call`, or else more of the last one's arguments."""
        self._started_calls[choice] += bool(call)
        index = self._started_calls[choice] - 1
        if call:
            entries.append({"index": index} | _call(call, ""))
        elif entries:
            entries[-1]["function"]["arguments"] += text
        else:
            entries.append({"index": index, "function": {"arguments": text}})

    def _finish_reason(self, event: Finished) -> str:
        return (
            "tool_calls"
            if self._whole_calls[event.index] and event.reason == "stop"
            else event.reason
        )

    def _whole(self, pieces: Sequence[Json]) -> Json:
        message: Json = _joined(piece["delta"] for piece in pieces) | {"refusal": None}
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
        if body.echo and body.suffix:
            raise unsupported("echo", "it cannot be combined with suffix")
        prompts = events.TextPrompts(
            prompts=body.prompts,
            suffix=body.suffix,
            echo=body.echo,
            add_special_tokens=body.add_special_tokens,
        )
        max_tokens = 16 if body.max_tokens is None else body.max_tokens
        more = {"max_tokens": max_tokens, "logprobs": body.logprobs}
        if body.echo and body.logprobs is not None:
            more["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
        return self._request(prompts, **more)

    def _blank(self) -> Json:
        return {"text": ""}

    def _opening(self, event: Opened) -> Json:
        if self.body.logprobs is None:
            return {"text": event.echo} if event.echo else {}
        logprobs = text_logprobs(event.prompt_logprobs if self.body.echo else ())
        if logprobs["tokens"]:
            logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        is_empty = self.stream and not self.body.echo
        return {} if is_empty else {"text": event.echo, "logprobs": logprobs}

    def _piece(self, delta: Delta) -> Json:
        text = "".join(part.text for part in delta.parts)
        if not delta.logprobs:
            return {"text": text} if text else {}
        return {"text": text, "logprobs": text_logprobs(delta.logprobs)}

    def _whole(self, pieces: Sequence[Json]) -> Json:
        return {"text": "".join(piece["text"] for piece in pieces)}


def _call(call: ToolCall, arguments: str) -> Json:
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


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
            "reasoning_tokens": sum(answer.reasoning_tokens for answer in answers),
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
