"""A conversation with its tools, as the library, `batch` and every route hand one over."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NoReturn, NotRequired, TypedDict, get_args

from draftline.errors import UsageError
from draftline.text.chat import Message
from draftline.text.formats.schemas import matcher

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[str, ...] = get_args(Effort)
FUNCTION_NAME = r"^[\w.:/-]{1,128}$"


@dataclass(frozen=True)
class Function:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None
    strict: bool = False

    @property
    def schema(self) -> Mapping[str, Any]:
        nothing = {"properties": {}, "additionalProperties": False}
        return {"type": "object", **(self.parameters or nothing)}

    @cached_property
    def accepts(self) -> Callable[[object], bool]:
        """A check of a call's arguments. Only a strict function's can fail."""
        if not self.strict:
            return lambda arguments: True
        import jsonschema_rs

        try:
            return jsonschema_rs.validator_for(
                dict(self.schema),
                validate_formats=False,
                retriever=_no_retrieval,
                keywords={"pattern": _Pattern},
            ).is_valid
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            cause = str(error).partition("\n")[0]
            raise UsageError(
                f"the schema of the strict tool {self.name} is not valid ({cause:.200}); mend it"
            ) from None

    def as_tool(self) -> dict[str, Any]:
        """As templates take one."""
        fields = {"name": self.name, "description": self.description, "parameters": self.parameters}
        given = {key: value for key, value in fields.items() if value is not None}
        return {"type": "function", "function": given}


class ChatOptions(TypedDict):
    """The options of `LLM.chat` that `generate` lacks."""

    chat_template_kwargs: NotRequired[Mapping[str, Any] | None]
    tools: NotRequired[Sequence[Mapping[str, Any]] | None]
    tool_choice: NotRequired[str | Mapping[str, Any] | None]
    reasoning_effort: NotRequired[str | None]


@dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: Sequence[Message]
    """As chat templates take them. A call's arguments may be JSON text."""
    functions: Sequence[Function] = ()
    tool_choice: Literal["none", "auto", "required"] = "auto"
    required_function: str | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    """`continue_final_message` is taken from these too, as in transformers."""

    def __post_init__(self) -> None:
        if self.reasoning_effort not in (None, *EFFORTS):
            raise UsageError(
                f"reasoning_effort must be one of {', '.join(EFFORTS)}, "
                f"not {self.reasoning_effort!r:.60}"
            )
        if self.tool_choice == "required" and not self.callable:
            raise UsageError("tool_choice asks for a function that is not in tools; add it")

    @classmethod
    def of(cls, messages: Sequence[Message], options: ChatOptions) -> "Conversation":
        """From tools and a choice in the form of OpenAI's API."""
        variables, tools = options.get("chat_template_kwargs"), options.get("tools") or ()
        if not isinstance(variables, Mapping | None):
            raise UsageError("chat_template_kwargs must map variable names to values")
        choice: Any = options.get("tool_choice") or "auto"
        match choice:
            case "none" | "auto" | "required":
                name = None
            case {"function": {"name": str(name)}}:
                choice = "required"
            case _:
                raise UsageError(
                    'tool_choice must be auto, none, required or {"function": {"name": ...}}'
                )
        return cls(
            messages=messages,
            functions=[*map(_function, tools if isinstance(tools, list | tuple) else [None])],
            tool_choice=choice,
            required_function=name,
            reasoning_effort=options.get("reasoning_effort"),
            template_variables=variables or {},
        )

    @property
    def callable(self) -> Sequence[Function]:
        if name := self.required_function:
            return [function for function in self.functions if function.name == name][:1]
        return () if self.tool_choice == "none" else self.functions

    @property
    def starts_an_answer(self) -> bool:
        """Whether the model's text will be a new message."""
        variables = self.template_variables
        is_continued = variables.get("continue_final_message")
        return bool(variables.get("add_generation_prompt", True)) and not is_continued

    @property
    def has_one_call(self) -> bool:
        return not self.parallel_tool_calls or bool(self.required_function)


class _Pattern:
    """The `pattern` keyword, in the grammar's dialect. The validator's own would refuse text that
    the grammar allows, such as a carriage return for a dot."""

    def __init__(self, schema: object, pattern: object, path: object) -> None:
        self._matches = matcher(pattern)

    def validate(self, value: object) -> None:
        if isinstance(value, str) and not self._matches(value):
            raise ValueError("it does not match the pattern")


def _no_retrieval(uri: str) -> NoReturn:
    """By default the validator would fetch a reference from the network or the disk."""
    raise ValueError("it lies outside the schema")


def _function(tool: object) -> Function:
    match tool:
        case {"function": {"name": str(name)} as given} if re.match(FUNCTION_NAME, name):
            description, parameters = given.get("description"), given.get("parameters")
            if isinstance(description, str | None) and isinstance(parameters, dict | None):
                return Function(name, description, parameters, given.get("strict") is True)
    example = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    raise UsageError(f"tools must be a list of objects such as {json.dumps(example)}")
