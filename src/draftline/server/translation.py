"""Turns the body of a request into the engine's requests, each with the writer of its choice."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from draftline.engine.input_processor import InputProcessor
from draftline.errors import UsageError
from draftline.logger import log
from draftline.sampling.params import SamplingParams
from draftline.server.choices import ChatChoice, Choice, TextChoice
from draftline.server.errors import ApiError, unsupported
from draftline.server.schema import MAX_SCHEMA_BYTES, Chat, Completion, Generation, text_of
from draftline.server.tools import ToolUse
from draftline.text.output_parser import CLOSE, THINK, OutputParser, State
from draftline.text.token_bytes import TokenBytes

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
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


class Translation:
    def __init__(self, intake: InputProcessor) -> None:
        self._intake, self._tokenizer = intake, intake.text.tokenizer
        self._token_bytes = TokenBytes(self._tokenizer, self._tokenizer.special_ids())
        self._defaults = _sampling_defaults(intake.text.generation_config)

    def chat(self, body: Chat) -> list[Choice]:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs; set that to true", "top_logprobs")
        _check_size([body.response_format, *(it.function.parameters for it in body.tools)])
        tools, template = ToolUse(body, self._intake.text.template), self._intake.text.template
        limits = (body.max_completion_tokens, body.max_tokens, self._intake.context_length)
        options = self._options(
            body,
            max_tokens=next(it for it in limits if it is not None),
            logprobs=body.top_logprobs if body.logprobs else None,
            stops=[CLOSE] if tools.functions and tools.one_call and not tools.forced else [],
        )
        messages, variables = tools.conversation()
        text = template.render(messages, body.chat_template_kwargs | variables)
        prompt, lark = self._intake.encode(text, special=False), tools.grammar(options.schema)
        state: State = "reasoning" if text.rstrip().endswith(THINK) else "opening"
        if tools.forced or options.schema is not None:  # the grammar leaves no room to think
            state = "content"
        names = [it.name for it in tools.functions]
        requests = self._intake.requests(prompt, options, chat=True, choices=body.n, lark=lark)
        return [ChatChoice(it, OutputParser(state, names), self._token_bytes) for it in requests]

    def completion(self, body: Completion) -> list[Choice]:
        if body.best_of not in (None, 1, body.n):
            raise unsupported("best_of")
        if body.echo and (body.logprobs is not None or body.suffix):
            raise unsupported("echo", "it cannot be combined with logprobs or suffix")
        _check_size(body.response_format)
        markers = self._fill_in_markers() if body.suffix else ()
        limit = 16 if body.max_tokens is None else body.max_tokens
        options = self._options(body, max_tokens=limit, logprobs=body.logprobs, stops=markers)
        choices: list[Choice] = []
        for given in body.prompts:
            prompt = (
                self._around(given, body.suffix, markers) if markers else self._intake.encode(given)
            )
            requests = self._intake.requests(prompt, options, chat=False, choices=body.n)
            text = given if isinstance(given, str) else self._tokenizer.decode(given)
            choices += (TextChoice(it, text, body.echo, self._token_bytes) for it in requests)
        return choices

    def _options(
        self, body: Generation, *, max_tokens: int, logprobs: int | None, stops: Sequence[str]
    ) -> SamplingParams:
        given = body.model_dump(include=set(_SAMPLING), exclude_none=True)
        sampling = self._defaults | given
        if sampling.get("top_k") in (0, -1):  # as other servers spell "off"
            del sampling["top_k"]
        if sampling.get("top_p") == 0:
            sampling |= {"top_p": 1, "temperature": 0}
        own = [body.stop] if isinstance(body.stop, str) else body.stop
        biases: Any = body.logit_bias
        return SamplingParams(
            **sampling,
            **body.model_dump(include={"seed", "presence_penalty", "frequency_penalty"}),
            max_tokens=max_tokens,
            logprobs=logprobs,
            stop=[*filter(None, own), *stops],
            logit_bias=biases,
            speculate=body.speculate,
            prediction=text_of(body.prediction.content) if body.prediction else None,
            response_format=body.response_format,
            cache_salt=body.cache_salt,
        )

    def _fill_in_markers(self) -> tuple[str, ...]:
        for markers in _FILL_IN:
            if all(self._tokenizer.token_id(it) is not None for it in markers[:3]):
                return markers
        raise unsupported("suffix", "this model has no fill-in-the-middle tokens, so leave it out")

    def _around(self, prefix: str | list[int], suffix: str, markers: Sequence[str]) -> list[int]:
        first, second, third = (self._tokenizer.token_id(it) or 0 for it in markers[:3])
        before, after = (self._intake.encode(it, special=False) for it in (prefix, suffix))
        start = self._tokenizer.encode("", add_special_tokens=True)[:1]
        return [*start, first, *before, second, *after, third]


def _check_size(schemas: object) -> None:
    if len(json.dumps(schemas)) > MAX_SCHEMA_BYTES:
        raise ApiError(400, f"the schemas take over {MAX_SCHEMA_BYTES} bytes; shorten them")


def _sampling_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """The model's own, and OpenAI's where it has none."""
    defaults: dict[str, Any] = {"temperature": 1}
    for name in _SAMPLING:
        if config.get(name) is not None and (name, config[name]) != ("top_k", 0):
            try:
                SamplingParams(**{name: config[name]})
                defaults[name] = config[name]
            except UsageError as error:
                log.warning("ignoring a default in generation_config.json: %s", error)
    return defaults | ({"temperature": 0} if config.get("do_sample") is False else {})
