"""Turns a ServiceRequest into the engine's requests, and their chunks into events."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from draftline.checks import token_ids
from draftline.engine.request import Request
from draftline.engine.results import Chunk, TokenLogprob
from draftline.engine.truncation import cut_for, starting_at
from draftline.errors import UsageError
from draftline.logger import log
from draftline.runtime import Runtime
from draftline.sampling.params import SamplingParams
from draftline.server.errors import ApiError, unsupported
from draftline.server.events import (
    AnswerEvent,
    Delta,
    Finished,
    Opened,
    Scored,
    ScoredToken,
    ServiceRequest,
    TextPrompts,
    Tokenized,
    Turn,
)
from draftline.text.conversation import Conversation
from draftline.text.token_bytes import TokenBytes

_MAX_ECHO = 8 << 20  # characters, in all the choices together
_MAX_PROMPT_LOGPROBS = 300_000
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
    token_bytes: TokenBytes
    echo: str = ""
    offset: int = 0
    conversation: Conversation | None = None
    """As the model is shown it."""
    _unsent: dict[int, TokenLogprob] = field(default_factory=dict)
    """By place in the answer."""
    _tokens: int = 0

    def opened(self, index: int) -> Opened:
        request, scored = self.request, list[ScoredToken]()
        if request.params.prompt_logprobs is not None:
            start, self.offset = self.offset, 0
            logprobs = TokenLogprob(request.prompt[0], 0, ()), *request.prompt_logprobs
            scored, self.offset = [*map(self._scored, logprobs)], start
        stats = request.stats
        return Opened(index, stats.prompt_tokens, stats.cached_tokens, self.echo, scored)

    def delta(self, index: int, chunk: Chunk) -> Delta:
        scored = None
        if chunk.logprobs is not None:
            self._unsent.update(enumerate(chunk.logprobs, self._tokens))
            self._tokens += len(chunk.logprobs)
            scored = [self._scored(self._unsent.pop(place)) for place in chunk.content_tokens]
        return Delta(index, chunk.parts, scored, chunk.pieces, chunk.sources)

    def finished(self, index: int, arrived: float, first_token: float, now: float) -> Finished:
        """The times are those of `time.perf_counter`."""
        request = self.request
        assert request.finish_reason and request.admitted is not None
        return Finished(
            index=index,
            reason=request.finish_reason,
            stats=request.stats,
            stop_string=request.output.stops.found,
            reasoning_tokens=request.output.reasoning_tokens,
            queue_seconds=request.admitted - arrived,
            first_token_seconds=first_token - arrived,
            decode_seconds=now - first_token,
            drafts=request.drafts,
            drafted=request.drafted,
            accepted=request.accepted,
        )

    def whole(self, index: int, chunks: Sequence[Chunk]) -> list[AnswerEvent]:
        """The events of an answer that is over, with no times."""
        deltas = (self.delta(index, chunk) for chunk in chunks)
        return [self.opened(index), *deltas, self.finished(index, 0, 0, 0)]

    def _scored(self, token: TokenLogprob) -> ScoredToken:
        own, *top = (
            Scored(token_id, self.token_bytes.of([token_id]), logprob)
            for token_id, logprob in (token[:2], *token.top)
        )
        offset = self.offset
        self.offset += sum(
            byte & 0xC0 != 0x80 for byte in own.data
        )  # a character, at its first byte
        return ScoredToken(own, top, offset)


class Preparer:
    def __init__(self, runtime: Runtime) -> None:
        self._inputs, self._tokenizer = runtime.inputs, runtime.inputs.tokenizer
        self._token_bytes = TokenBytes(self._tokenizer, self._tokenizer.special_ids())
        self._vocab_size = runtime.target.model.info.vocab_size
        self._defaults = _sampling_defaults(runtime.target.checkpoint.generation_config)
        self._defaults["max_tokens"] = runtime.inputs.context_length
        self._defaults |= runtime.target.checkpoint.modelfile.options

    def answers(self, request: ServiceRequest) -> list[Answer]:
        if isinstance(given := self._input(request), Conversation):
            return _checked(self._chat(given, request))
        return _checked(self._completions(given, request))

    def tokenized(self, request: ServiceRequest) -> Tokenized:
        inputs, given = self._inputs, self._input(request)
        if isinstance(given, Conversation):
            tokens = inputs.encode(inputs.prompts.build(given).text, special=False)
        else:
            tokens = inputs.encode(given.prompts[0], special=given.add_special_tokens)
        tokens = token_ids("tokens", tokens, self._vocab_size)
        text = self._tokenizer.decode(tokens, skip_special_tokens=False)
        return Tokenized(tokens, text, inputs.context_length)

    def _input(self, request: ServiceRequest) -> Conversation | TextPrompts:
        if not isinstance(turn := request.input, Turn):
            return turn
        inputs, conversation = self._inputs, turn.conversation
        if not inputs.chat_template.exists:
            text = "\n".join(message["content"] for message in conversation.messages)
            tokens = inputs.encode(text, special=not turn.earlier_tokens)
        elif turn.earlier_tokens:
            tokens = inputs.encode(inputs.prompts.build(conversation).text, special=False)
        else:
            return conversation
        return TextPrompts(prompts=[[*turn.earlier_tokens, *tokens]])

    def _chat(self, conversation: Conversation, request: ServiceRequest) -> list[Answer]:
        params = self._params(request, ())
        if request.truncate and (cut := cut_for(conversation, self._inputs, params.max_tokens)):
            log.warning("a chat outgrew the context, so it starts at its message %d", cut + 1)
            conversation = replace(conversation, messages=starting_at(cut, conversation.messages))
        choices = self._inputs.chat(conversation, params, request.n)
        return [Answer(choice, self._token_bytes, conversation=conversation) for choice in choices]

    def _completions(self, texts: TextPrompts, request: ServiceRequest) -> list[Answer]:
        markers = self._fill_in_markers() if texts.suffix else ()
        prompts: Iterable[Sequence[int]] = (
            self._inputs.encode(given, special=texts.add_special_tokens) for given in texts.prompts
        )
        if markers:
            suffix = self._inputs.encode(texts.suffix, special=False)
            prompts = (self._around(given, suffix, markers) for given in texts.prompts)
        params, n = self._params(request, markers), request.n
        choices = self._inputs.completions(prompts, params, n)
        answers, echoed = list[Answer](), 0
        for index, given in enumerate(texts.prompts):
            text = given if isinstance(given, str) else self._tokenizer.decode(given)
            echo = text if texts.echo else ""
            if (echoed := echoed + n * len(echo)) > _MAX_ECHO:
                message = f"echo would repeat over {_MAX_ECHO} characters; lower n, or leave it out"
                raise ApiError(400, message, "echo")
            answers += (
                Answer(choice, self._token_bytes, echo, len(text))
                for choice in choices[index * n : (index + 1) * n]
            )
        return answers

    def _params(self, request: ServiceRequest, stops: Sequence[str]) -> SamplingParams:
        options = {**self._defaults, **request.options}
        options["stop"] = [*(options.get("stop") or self._defaults.get("stop", ())), *stops]
        if cap := request.max_tokens_cap:
            options["max_tokens"] = min(options["max_tokens"], cap)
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


def _checked(answers: list[Answer]) -> list[Answer]:
    if (top := answers[0].request.params.prompt_logprobs) is not None:
        count = (1 + top) * sum(len(answer.request.prompt) for answer in answers)
        if count > _MAX_PROMPT_LOGPROBS:
            message = f"the prompts would have over {_MAX_PROMPT_LOGPROBS} logprobs; ask for fewer"
            raise ApiError(400, message, "prompt_logprobs")
    return answers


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
