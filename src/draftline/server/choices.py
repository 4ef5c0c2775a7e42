"""Writes one answer's chunks as OpenAI's choices, and joins them if there is no stream."""

import secrets
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from draftline.engine.request import Request
from draftline.engine.results import Chunk, TokenLogprob
from draftline.text.output_parser import OutputParser
from draftline.text.token_bytes import TokenBytes

Json = dict[str, Any]

_MIN_LOGPROB = -9999.0  # JSON has no infinity


class Choice(Protocol):
    request: Request

    def opening(self) -> Json | None:
        """What is sent before any token."""

    def advance(self, chunk: Chunk) -> Json: ...

    def closing(self) -> Json:
        """The finish reason, with no text."""

    def whole(self, pieces: Sequence[Json]) -> Json:
        """All that the other three gave, as one."""


class ChatChoice:
    def __init__(self, request: Request, parser: OutputParser, token_bytes: TokenBytes) -> None:
        self.request, self._parser, self._token_bytes, self._calls = request, parser, token_bytes, 0

    def opening(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def advance(self, chunk: Chunk) -> Json:
        delta: Json = {}
        for kind, text, name in self._parser.push(chunk.text, last=bool(chunk.finish_reason)):
            if kind == "call":
                call = {
                    "index": self._calls,
                    "id": f"call_{secrets.token_hex(12)}",
                    "type": "function",
                }
                delta.setdefault("tool_calls", []).append(
                    call | {"function": {"name": name, "arguments": text}}
                )
                self._calls += 1
            else:
                delta[kind] = delta.get(kind, "") + text
        if chunk.logprobs is None:
            return {"delta": delta} if delta else {}
        entries = [
            self._entry(it.token_id, it.logprob)
            | {"top_logprobs": [self._entry(*top) for top in it.top]}
            for it in _spoken(chunk.logprobs, self.request)
        ]
        return {"delta": delta, "logprobs": {"content": entries, "refusal": None}}

    def closing(self) -> Json:
        reason = self.request.finish_reason
        return {
            "delta": {},
            "finish_reason": "tool_calls" if self._calls and reason == "stop" else reason,
        }

    def whole(self, pieces: Sequence[Json]) -> Json:
        message: Json = _joined(it["delta"] for it in pieces) | {"refusal": None}
        for call in message.get("tool_calls", ()):
            del call["index"]
        if self._calls and not message["content"]:
            message["content"] = None
        return {"message": message} | _ending(pieces)

    def _entry(self, token: int, logprob: float) -> Json:
        data = self._token_bytes.of([token])
        return {"token": _shown(data), "logprob": max(logprob, _MIN_LOGPROB), "bytes": list(data)}


class TextChoice:
    def __init__(self, request: Request, prompt: str, echo: bool, token_bytes: TokenBytes) -> None:
        self.request, self._token_bytes = request, token_bytes
        self._echo, self._offset = prompt if echo else "", len(prompt)

    def opening(self) -> Json | None:
        return {"text": self._echo} if self._echo else None

    def advance(self, chunk: Chunk) -> Json:
        if chunk.logprobs is None:
            return {"text": chunk.text} if chunk.text else {}
        spoken, offsets = _spoken(chunk.logprobs, self.request), []
        for it in spoken:
            offsets.append(self._offset)
            # Each character is counted at its first byte.
            self._offset += sum(byte & 0xC0 != 0x80 for byte in self._token_bytes.of([it.token_id]))
        logprobs = {
            "tokens": [self._name(it.token_id) for it in spoken],
            "token_logprobs": [max(it.logprob, _MIN_LOGPROB) for it in spoken],
            "top_logprobs": [
                {
                    self._name(token): max(logprob, _MIN_LOGPROB)
                    for token, logprob in (*it.top, it[:2])
                }
                for it in spoken
            ],
            "text_offset": offsets,
        }
        return {"text": chunk.text, "logprobs": logprobs}

    def closing(self) -> Json:
        return {"text": "", "finish_reason": self.request.finish_reason}

    def whole(self, pieces: Sequence[Json]) -> Json:
        return {"text": "".join(it["text"] for it in pieces)} | _ending(pieces)

    def _name(self, token: int) -> str:
        return _shown(self._token_bytes.of([token]))


def _spoken(logprobs: Sequence[TokenLogprob], request: Request) -> list[TokenLogprob]:
    """As in OpenAI's API, the token that ends an answer is not listed."""
    return [it for it in logprobs if it.token_id not in request.eos_ids]


def _shown(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def _ending(pieces: Sequence[Json]) -> Json:
    logprobs = _joined(it["logprobs"] for it in pieces if "logprobs" in it)
    return {"logprobs": logprobs or None, "finish_reason": pieces[-1]["finish_reason"]}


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
