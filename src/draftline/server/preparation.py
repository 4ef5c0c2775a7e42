"""Turns a ServiceRequest into the engine's requests, and their chunks into events."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from draftline.engine.request import Request
from draftline.engine.results import Chunk, TokenLogprob
from draftline.errors import UsageError
from draftline.logger import log
from draftline.runtime import Runtime
from draftline.sampling.params import SamplingParams
from draftline.server.errors import ApiError, unsupported
from draftline.server.events import (
    Conversation,
    Delta,
    Finished,
    ScoredToken,
    ServiceRequest,
    TextPrompts,
)
from draftline.server.tools import ToolUse
from draftline.text.chat import plain_conversation
from draftline.text.output_parser import CLOSE, THINK, OutputParser, State
from draftline.text.token_bytes import TokenBytes

_MAX_ECHO = 8 << 20  # characters, in all the choices together
_MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# The tokens before the prefix, the suffix and the middle, then any that also end the middle.
_FILL_IN = (
    (
        "<|fim_prefix|>",
        "<|fim_suffix|>",
        "<|fim_middle|>",
        "<|fim_pad|>",
        "<|file_sep|>",
        "<|endoftext|>",
    ),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<file_sep>"),
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),
)


@dataclass
class Answer:
    request: Request
    parser: OutputParser
    token_bytes: TokenBytes
    opening: str | None
    """What to echo in an Opened event, or None for no such event."""
    offset: int = 0

    def delta(self, index: int, chunk: Chunk) -> Delta:
        parts, scored = self.parser.push(chunk.text, last=bool(chunk.finish_reason)), None
        if chunk.logprobs is not None:
            eos_ids = self.request.eos_ids
            scored = [
                self._scored(token) for token in chunk.logprobs if token.token_id not in eos_ids
            ]
        return Delta(index, parts, scored, chunk.pieces, chunk.sources)

    def finished(self, index: int, first_token_seconds: float, decode_seconds: float) -> Finished:
        request = self.request
        assert request.finish_reason
        return Finished(
            index=index,
            reason=request.finish_reason,
            stats=request.stats,
            first_token_seconds=first_token_seconds,
            decode_seconds=decode_seconds,
            drafts=request.drafts,
            drafted=request.drafted,
            accepted=request.accepted,
        )

    def _scored(self, token: TokenLogprob) -> ScoredToken:
        data, offset = self.token_bytes.of([token.token_id]), self.offset
        self.offset += sum(byte & 0xC0 != 0x80 for byte in data)  # a character, at its first byte
        top = [(self.token_bytes.of([token_id]), logprob) for token_id, logprob in token.top]
        return ScoredToken(data, token.logprob, top, offset)


class Preparer:
    def __init__(self, runtime: Runtime) -> None:
        self._inputs, self._tokenizer = runtime.inputs, runtime.inputs.tokenizer
        self._token_bytes = TokenBytes(self._tokenizer, self._tokenizer.special_ids())
        self._defaults = _sampling_defaults(runtime.target.checkpoint.generation_config)
        self._defaults["max_tokens"] = runtime.inputs.context_length

    def answers(self, request: ServiceRequest) -> list[Answer]:
        if isinstance(request.input, Conversation):
            return self._chat(request.input, request)
        return self._completions(request.input, request)

    def _chat(self, conversation: Conversation, request: ServiceRequest) -> list[Answer]:
        inputs, tools = self._inputs, ToolUse(conversation, self._inputs.chat_template)
        stops_at_call = tools.functions and tools.one_call and not tools.forced
        params = self._params(request, [CLOSE] if stops_at_call else [])
        messages, variables = tools.template_input()
        variables = {**conversation.template_variables, **variables}
        text = inputs.chat_template.render(messages, variables)
        prompt, lark = inputs.encode(text, special=False), tools.grammar(params.schema)
        state: State = "reasoning" if text.rstrip().endswith(THINK) else "opening"
        if tools.forced or params.schema is not None:  # the grammar leaves no room to think
            state = "content"
        names = [function.name for function in tools.functions]
        choices = inputs.requests(
            prompt,
            params,
            chat=True,
            choices=request.n,
            lark=lark,
            messages=plain_conversation(messages, variables),
        )
        return [
            Answer(choice, OutputParser(state, names), self._token_bytes, opening="")
            for choice in choices
        ]

    def _completions(self, texts: TextPrompts, request: ServiceRequest) -> list[Answer]:
        markers = self._fill_in_markers() if texts.suffix else ()
        prompts: Iterable[Sequence[int]] = map(self._inputs.encode, texts.prompts)
        if markers:
            suffix = self._inputs.encode(texts.suffix, special=False)
            prompts = (self._around(given, suffix, markers) for given in texts.prompts)
        params, n = self._params(request, markers), request.n
        choices = self._inputs.batch(prompts, params, chat=False, choices=n)
        answers, echoed = list[Answer](), 0
        for index, given in enumerate(texts.prompts):
            text = given if isinstance(given, str) else self._tokenizer.decode(given)
            echo = text if texts.echo else None
            if (echoed := echoed + n * len(echo or "")) > _MAX_ECHO:
                message = f"echo would repeat over {_MAX_ECHO} characters; lower n, or leave it out"
                raise ApiError(400, message, "echo")
            answers += (
                Answer(choice, OutputParser("content", ()), self._token_bytes, echo, len(text))
                for choice in choices[index * n : (index + 1) * n]
            )
        return answers

    def _params(self, request: ServiceRequest, stops: Sequence[str]) -> SamplingParams:
        options = {**self._defaults, **request.options}
        options["stop"] = [*options.get("stop", ()), *stops]
        return SamplingParams(**options)

    def _fill_in_markers(self) -> tuple[str, ...]:
        for markers in _FILL_IN:
            if all(self._tokenizer.token_id(marker) is not None for marker in markers[:3]):
                return markers
        raise unsupported("suffix", "this model has no fill-in-the-middle tokens, so leave it out")

    def _around(
        self, prefix: str | list[int], suffix: Sequence[int], markers: Sequence[str]
    ) -> list[int]:
        first, second, third = (self._tokenizer.token_id(marker) or 0 for marker in markers[:3])
        before = self._inputs.encode(prefix, special=False)
        start = self._tokenizer.encode("", add_special_tokens=True)[:1]
        return [*start, first, *before, second, *suffix, third]


def _sampling_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """The model's own, and temperature 1 with no filter where it has none."""
    defaults: dict[str, Any] = {"temperature": 1}
    for name in _MODEL_DEFAULTS:
        if config.get(name) is not None and (name, config[name]) != ("top_k", 0):
            try:
                SamplingParams(**{name: config[name]})
                defaults[name] = config[name]
            except UsageError as error:
                log.warning("ignoring a default in generation_config.json: %s", error)
    return defaults | ({"temperature": 0} if config.get("do_sample") is False else {})
