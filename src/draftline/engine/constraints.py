"""Chooses and compiles the grammar that holds an answer, or that only guides its drafts."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

from llguidance.gbnf_to_lark import gbnf_to_lark

from draftline.errors import UsageError, one_line
from draftline.logger import log
from draftline.sampling.chat_grammar import chat_grammar, refuse_unenforced
from draftline.sampling.grammar import Grammar, Grammars, json_rule
from draftline.sampling.params import SamplingParams
from draftline.text.chat_prompt import ChatPrompt
from draftline.text.conversation import Conversation, Function
from draftline.text.formats.registry import ChatFormat
from draftline.text.formats.rules import Rules, literal, regex
from draftline.text.token_bytes import TokenBytes
from draftline.text.tokenizer import Tokenizer


class Constraints:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, format: ChatFormat) -> None:
        self._tokenizer, self._vocab_size, self._format = tokenizer, vocab_size, format
        special = tokenizer.special_ids()
        self.markers = {special[name]: name for name in format.markers & special.keys()}
        """The special tokens that a chat's grammar and parser take for their text."""

    def for_text(self, params: SamplingParams, eos_ids: Collection[int]) -> Grammar | None:
        if not (content := _content_rule(params)):
            return None
        rules = Rules(json_rule)
        return self._for_text.compile(rules.grammar(content(rules)), eos_ids)

    def for_chat(
        self,
        prompt: ChatPrompt,
        conversation: Conversation,
        params: SamplingParams,
        eos_ids: Collection[int],
    ) -> tuple[Grammar | None, Grammar | None]:
        """The grammar that holds the answer, or else one that only guides its drafts."""
        content, functions = _content_rule(params), conversation.callable
        lark = partial(chat_grammar, self._format, prompt, conversation, content)
        if not content and not functions:
            return None, None
        holds = (
            content
            or conversation.tool_choice == "required"
            or not self._format.has_own_calls
            or any(function.strict for function in functions)
        )
        with suppress(UsageError):
            grammar = self._for_chat.compile(lark(functions), eos_ids)
            return (grammar, None) if holds else (None, grammar)
        if not holds:
            return None, None

        def possible(function: Function) -> Function:
            """A schema that was not asked to be enforced need not be possible."""
            try:
                self._for_chat.compile(lark([function]), eos_ids)
            except UsageError:
                if function.strict:
                    raise
                return _with_names_alone(function)
            return function

        return self._for_chat.compile(lark([*map(possible, functions)]), eos_ids), None

    @cached_property
    def _for_text(self) -> Grammars:
        return Grammars(TokenBytes(self._tokenizer, ()), self._vocab_size)

    @cached_property
    def _for_chat(self) -> Grammars:
        if not self.markers:
            return self._for_text
        return Grammars(TokenBytes(self._tokenizer, self.markers.values()), self._vocab_size)


def _with_names_alone(function: Function) -> Function:
    properties = function.schema.get("properties")
    names = properties if isinstance(properties, dict) else ()
    return replace(
        function, parameters={"type": "object", "properties": {name: {} for name in names}}
    )


def _content_rule(params: SamplingParams) -> Callable[[Rules], str] | None:
    if params.schema is not None:
        return partial(_schema_rule, params)
    if (pattern := params.regex) is not None:
        return lambda rules: rules.add(regex(pattern))
    if params.grammar:
        return partial(_gbnf_rule, params.grammar)
    if params.choices:
        return lambda rules: rules.add(" | ".join(map(literal, params.choices)))
    return None


def _gbnf_rule(gbnf: str, rules: Rules) -> str:
    try:
        return rules.add(f"%lark {{\n{gbnf_to_lark(gbnf)}\n}}")
    except Exception as error:  # the converter raises plain ones
        raise UsageError(f"the grammar is not valid GBNF ({one_line(error)}); mend it") from None


def _schema_rule(params: SamplingParams, rules: Rules) -> str:
    rule = rules.json(params.schema or {})
    if params.is_strict:
        refuse_unenforced("the response format", rules)
    if names := ", ".join(sorted(rules.unenforced)):
        log.warning("the schema is enforced except for: %.300s; validate the answer", names)
    return rule
