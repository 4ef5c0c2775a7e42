"""What a request in OpenAI's API may hold, and the limits on it. A null counts as absent.

Pydantic collects an error for every bad item in every branch of a union. So here each list stops
at its first, and a mapping is measured before its entries are validated.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from draftline.server.api.adapter import MAX_ANSWERS
from draftline.server.errors import ApiError, unsupported

MAX_SCHEMA_BYTES = 256 << 10
"""For its tools and response format together."""

_MAX_BIASES = 4096
_MAX_IGNORED = 32  # names in a reply

_Item = TypeVar("_Item")
_List = Annotated[list[_Item], Field(fail_fast=True)]
_Stop = Annotated[str, Field(max_length=1000)]


def _few_biases(given: Any) -> Any:
    if isinstance(given, dict) and len(given) > _MAX_BIASES:
        raise ValueError(f"it should have at most {_MAX_BIASES} entries")
    return given


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, given: Any, info: ValidationInfo) -> Any:
        """Leaves out nulls. One unknown field is kept, to be refused; or where they are ignored,
        their names go to the context."""
        if not isinstance(given, dict):
            return given
        fields = cls.model_fields
        known = {key: given[key] for key in fields if given.get(key) is not None}
        unknown = (key for key, value in given.items() if value is not None and key not in fields)
        if cls.model_config["extra"] == "forbid":
            return known | dict.fromkeys(islice(unknown, 1))
        if info.context is not None and len(known) < len(given):
            info.context.update(
                f"{cls.__name__}.{key:.100}" for key in islice(unknown, _MAX_IGNORED)
            )
        return known


class _Lenient(_Strict):
    """Clients send back what they were given, with fields of their own."""

    model_config = ConfigDict(extra="ignore")


class TextPart(_Lenient):
    type: Literal["text"]
    text: str


class Called(_Lenient):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(_Lenient):
    id: str = ""
    type: Literal["function"] = "function"
    function: Called


class Message(_Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | _List[TextPart] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: _List[ToolCall] = []
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None


class Function(_Lenient):
    name: Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(_Lenient):
    type: Literal["function"]
    function: Function


class Prediction(_Strict):
    type: Literal["content"]
    content: str | _List[TextPart]


class StreamOptions(_Lenient):
    include_usage: bool = False
    include_sources: bool = False


class Generation(_Strict):
    """Ranges that the engine checks are not checked again here."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MAX_ANSWERS)] = 1
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: _Stop | Annotated[_List[_Stop], Field(max_length=64)] = []
    logit_bias: Annotated[
        dict[Annotated[str, Field(max_length=12)], float],
        Field(max_length=_MAX_BIASES),
        BeforeValidator(_few_biases),
    ] = {}
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float | None = None
    response_format: dict[str, Any] | None = None
    prediction: Prediction | None = None
    speculate: bool = True
    cache_salt: Annotated[str, Field(max_length=1000)] = ""
    # These cannot change an answer.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None

    _ignored: tuple[str, ...] = ()

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        """Validates a parsed body, or raises ApiError."""
        unknown: set[str] = set()
        try:
            body = cls.model_validate(given, context=unknown)
        except ValidationError as error:
            raise _first_fault(error) from None
        return body.ignoring(unknown)

    def ignoring(self, unknown: set[str]) -> Self:
        self._ignored = tuple(sorted({*unknown, *islice(self._unused(), _MAX_IGNORED)}))
        return self

    @property
    def ignored(self) -> list[str]:
        """What was accepted and has no effect, for the reply to name."""
        return list(self._ignored[:_MAX_IGNORED])

    def _unused(self) -> Iterator[str]:
        given, used = self.response_format or {}, {"type"}
        if given.get("type") == "json_schema" and isinstance(given.get("json_schema"), dict):
            used.add("json_schema")
            prefix = "response_format.json_schema"
            yield from _others(prefix, given["json_schema"], {"schema", "name", "strict"})
        yield from _others("response_format", given, used)


class Chat(Generation):
    messages: Annotated[_List[Message], Field(min_length=1, max_length=10_000)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    tools: Annotated[_List[Tool], Field(max_length=256)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    modalities: _List[Literal["text"]] = []

    def _unused(self) -> Iterator[str]:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            yield "max_tokens"
        replaced = (
            {"messages", "tools"} if self.tools and self.tool_choice != "none" else {"messages"}
        )
        yield from (
            f"chat_template_kwargs.{key}" for key in replaced & self.chat_template_kwargs.keys()
        )
        yield from super()._unused()


class Completion(Generation):
    prompt: str | _List[int] | _List[str] | _List[_List[int]]
    suffix: str = ""
    echo: bool = False
    best_of: int | None = None
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None

    @property
    def prompts(self) -> list[str | list[int]]:
        given: Any = self.prompt
        several = isinstance(given, list) and given and not isinstance(given[0], int)
        return given if several else [given]


def text_of(content: str | list[TextPart]) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content)


def _others(prefix: str, given: dict[str, Any], used: set[str]) -> Iterator[str]:
    return (
        f"{prefix}.{key:.100}"
        for key, value in given.items()
        if value is not None and key not in used
    )


def _first_fault(error: ValidationError) -> ApiError:
    """Of the ways that a value fails to be one of several types, the deepest is the telling one."""
    faults = error.errors(include_url=False, include_input=False)
    same_field = [fault for fault in faults if fault["loc"][:1] == faults[0]["loc"][:1]]
    fault = max(
        same_field, key=lambda fault: (len(fault["loc"]), not fault["type"].endswith("_type"))
    )
    location = list(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        return unsupported(".".join(location)[:200])
    # The location also names the branches of unions, which mean nothing to a client.
    steps = [step for step in location if step.isdecimal() or _is_field(step)]
    param = ".".join(steps or location[:1])[:200]
    return ApiError(400, f"{param} is not valid: {fault['msg']}", param)


def _is_field(step: str) -> bool:
    return step.isidentifier() and step.islower() and step not in ("str", "int")
