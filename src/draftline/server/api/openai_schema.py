"""What a request for OpenAI's chat completions or completions may hold, with vLLM's additions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from draftline.server.api.adapter import MAX_ANSWERS, Json, text_in
from draftline.server.api.schema import Body, ContentPart, FunctionName, Items, Model, Stop, Stops
from draftline.text.conversation import Effort

_MAX_BIASES = 4096

_TopLogprobs = Annotated[int, Field(ge=0, le=20)]
_Pattern = Annotated[str, Field(max_length=10_000)]
_Grammar = Annotated[str, Field(max_length=30_000)]
_Choices = Annotated[Items[Stop], Field(min_length=1, max_length=1000)]

# OpenAI's, vLLM's, llama.cpp's and Ollama's.
_REFUSED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("audio", "web_search_options", "structural_tag"), ()),
    **dict.fromkeys(("chat_template", "think", "prompt_embeds"), ()),
    **dict.fromkeys(("truncate_prompt_tokens", "allowed_token_ids"), ()),
    **dict.fromkeys(("functions", "bad_words", "documents", "logits_processors", "lora"), ([],)),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "top_a"), (0,)),
    **dict.fromkeys(("length_penalty", "typical_p", "tfs_z"), (1,)),
    "format": ("",),
    "function_call": ("none", "auto"),
    "options": ({},),
}


def _few_biases(given: Any) -> Any:
    if isinstance(given, dict) and len(given) > _MAX_BIASES:
        raise ValueError(f"it should have at most {_MAX_BIASES} entries")
    return given


class TextPart(Model):
    type: Literal["text"]
    text: str


class Called(Model):
    """An interrupted call may lack any part."""

    name: str = "unknown"
    input: str | None = None
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Model):
    id: str = ""
    type: str = "function"
    function: Called = Called()
    custom: Called | None = None


class Message(Model):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Items[ContentPart] | dict[str, Any] = ""
    refusal: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[ToolCall] = []
    tool_call_id: str | None = None
    function_call: Called | None = None
    audio: None = None


class Function(Model):
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Model):
    type: Literal["function"]
    function: Function


class Prediction(Model):
    type: Literal["content"]
    content: str | Items[TextPart]


class StreamOptions(Model):
    include_usage: bool = False
    include_sources: bool = False


class StructuredOutputs(Model):
    refused: ClassVar[Mapping[str, tuple[object, ...]]] = {"structural_tag": ()}

    json_schema: Annotated[dict[str, Any] | None, Field(alias="json")] = None
    json_object: bool = False
    regex: _Pattern | None = None
    choice: _Choices | None = None
    grammar: _Grammar = ""


class Generation(Body):
    """Ranges that the engine checks are not checked again here."""

    refused: ClassVar[Mapping[str, tuple[object, ...]]] = _REFUSED

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_progress: bool = False
    n: Annotated[int, Field(ge=1, le=MAX_ANSWERS)] = 1
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: Stop | Stops = []
    logit_bias: Annotated[
        dict[Annotated[str, Field(max_length=12)], float],
        Field(max_length=_MAX_BIASES),
        BeforeValidator(_few_biases),
    ] = {}
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    response_format: dict[str, Any] | None = None
    prediction: Prediction | None = None
    speculate: bool = True
    cache_salt: Annotated[str, Field(max_length=1000)] = ""
    ignore_eos: bool = False
    min_tokens: int = 0
    stop_token_ids: Annotated[Items[int], Field(max_length=1000)] = []
    skip_special_tokens: bool = True
    prompt_logprobs: _TopLogprobs | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: dict[str, Any] | None = None
    guided_regex: _Pattern | None = None
    guided_choice: _Choices | None = None
    guided_grammar: _Grammar = ""
    # llama.cpp's
    grammar: _Grammar = ""
    json_schema: dict[str, Any] | None = None
    n_predict: int | None = None
    repeat_penalty: float | None = None
    # These cannot change an answer.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None
    prompt_cache_options: Any = None
    cache_prompt: Any = None
    keep_alive: Any = None

    def _unused(self) -> Iterator[str]:
        if self.return_progress and not self.stream:
            yield "return_progress"
        given, used = self.response_format or {}, {"type"}
        if given.get("type") == "json_schema" and isinstance(given.get("json_schema"), dict):
            used.add("json_schema")
            prefix = "response_format.json_schema"
            yield from _others(prefix, given["json_schema"], {"schema", "name", "strict"})
        yield from _others("response_format", given, used)


class Messages(Model):
    """What makes a chat's prompt."""

    messages: Annotated[Items[Message], Field(min_length=1, max_length=10_000)]
    tools: Annotated[Items[Tool], Field(max_length=256)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class Chat(Generation, Messages):
    max_completion_tokens: int | None = None
    thinking_token_budget: int | None = None
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0
    modalities: Items[Literal["text"]] = []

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
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    suffix: str = ""
    echo: bool = False
    add_special_tokens: bool = True
    best_of: int | None = None
    logprobs: _TopLogprobs | None = None

    @property
    def prompts(self) -> list[str | list[int]]:
        given: Any = self.prompt
        several = isinstance(given, list) and given and not isinstance(given[0], int)
        return given if several else [given]


class Tokenize(Body, Messages):
    messages: Annotated[Items[Message], Field(max_length=10_000)] = []
    prompt: str | None = None
    add_special_tokens: bool = True


class Detokenize(Body):
    tokens: Annotated[Items[int], Field(max_length=300_000)]


def text_of(content: str | Sequence[TextPart | ContentPart] | Json, separator: str = "\n") -> str:
    if isinstance(content, str | dict):
        return text_in(content)
    return separator.join(
        part.text if isinstance(part, TextPart) else part.shown() for part in content
    )


def _others(prefix: str, given: dict[str, Any], used: set[str]) -> Iterator[str]:
    return (
        f"{prefix}.{key:.100}"
        for key, value in given.items()
        if value is not None and key not in used
    )
