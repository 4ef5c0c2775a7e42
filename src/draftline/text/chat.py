"""Renders a model's chat template in Jinja's sandbox, with what transformers gives a template."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from draftline.errors import ModelError, UsageError, one_line

Message = Mapping[str, Any]
"""Such as `{"role": "user", "content": "Hello"}`."""


class ChatTemplate:
    def __init__(self, model: str, source: object, named_tokens: Mapping[str, str]) -> None:
        """`source` is a template, or several by name as tokenizer_config.json lists them."""
        self._model, self._named_tokens = model, named_tokens
        if isinstance(source, list):
            source = {
                entry.get("name"): entry.get("template")
                for entry in source
                if isinstance(entry, dict)
            }
        sources = source if isinstance(source, dict) else {"default": source}
        self._sources = {
            name: template
            for name, template in sources.items()
            if template and isinstance(template, str)
        }

    @property
    def exists(self) -> bool:
        return "default" in self._sources

    def check(self) -> None:
        """Raises ModelError now, if it is not valid Jinja."""
        _ = self._templates

    def mentions(self, word: str) -> bool:
        return any(word in source for source in self._sources.values())

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any] | None) -> str:
        """The template writes every special token itself, so the tokenizer must add none."""
        if not self.exists:
            raise UsageError(
                f"{self._model} has no chat template; use an instruct model, or give raw text"
            )
        defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
        context = {**defaults, **self._named_tokens, **(variables or {})}
        context["messages"] = checked_messages(messages)
        name = "tool_use" if context["tools"] and "tool_use" in self._sources else "default"
        template = self._templates[name]
        try:
            return template.render(context)
        except Exception as error:  # a template can fail in any way that Python's operators can
            raise UsageError(
                f"the chat template of {self._model} refuses these messages ({one_line(error)}); "
                "change them, or give raw text"
            ) from error

    @cached_property
    def _templates(self) -> dict[str, jinja2.Template]:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
        try:
            return {name: environment.from_string(source) for name, source in self._sources.items()}
        except jinja2.TemplateError as error:
            raise ModelError(
                f"the chat template of {self._model} is not valid ({one_line(error)}); "
                "mend it, or give raw text"
            ) from error


class MissingTemplate(ChatTemplate):
    """For a chat model whose template cannot be had. Raw text would give it the wrong prompt."""

    def __init__(self, message: str) -> None:
        super().__init__("", {"default": " "}, {})
        self._message = message

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any] | None) -> str:
        raise UsageError(self._message)


def plain_conversation(
    messages: Sequence[Message], variables: Mapping[str, Any] | None
) -> Sequence[Message]:
    """A copy of the messages, if any model's template would give their whole prompt. With tools,
    documents or an answer to go on with it would not, and there are none."""
    given = variables or {}
    has_more = given.get("tools") or given.get("documents")
    if has_more or not given.get("add_generation_prompt", True):
        return ()
    return (
        () if any(message.get("tool_calls") for message in messages) else checked_messages(messages)
    )


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(
    value: object, ensure_ascii: bool = False, indent: int | None = None, **more: Any
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **more)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def checked_messages(messages: object) -> list[dict[str, Any]]:
    example = '[{"role": "user", "content": "Hello"}]'
    if not isinstance(messages, list | tuple) or not messages:
        raise UsageError(f"messages must be a list that is not empty, such as {example}")
    checked = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise UsageError(f"message {index} needs a role and content, as in {example}")
        content = message.get("content")
        if isinstance(content, list) and all(map(_is_text_part, content)):
            message = {**message, "content": "\n".join(part["text"] for part in content)}
        elif not isinstance(content, str) and not (content is None and message.get("tool_calls")):
            raise UsageError(f"the content of message {index} must be text, as in {example}")
        if not isinstance(message.get("tool_calls") or [], list):
            raise UsageError(f"the tool_calls of message {index} must be a list")
        checked.append({**message, "content": message.get("content")})
    return checked


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)
