"""What a request in OpenAI's API may hold, and the limits on it. A null counts as absent."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from draftline.server.responses import MAX_ANSWERS

MAX_SCHEMA_BYTES = 256 << 10
"""For its tools and response format together."""

_Stop = Annotated[str, Field(max_length=1000)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return (
            {key: value for key, value in given.items() if value is not None}
            if isinstance(given, dict)
            else given
        )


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
    content: str | list[TextPart] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = []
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
    content: str | list[TextPart]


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
    stop: _Stop | Annotated[list[_Stop], Field(max_length=64)] = []
    logit_bias: Annotated[
        dict[Annotated[str, Field(max_length=12)], float], Field(max_length=4096)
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


class Chat(Generation):
    messages: Annotated[list[Message], Field(min_length=1, max_length=10_000)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    tools: Annotated[list[Tool], Field(max_length=256)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    modalities: list[Literal["text"]] = []


class Completion(Generation):
    prompt: str | list[int] | list[str] | list[list[int]]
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
