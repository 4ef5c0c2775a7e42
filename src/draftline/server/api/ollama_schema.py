"""What a request to Ollama's API may hold."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from draftline.checkpoint.modelfile import NOT_IMPLEMENTED
from draftline.server.api import openai_schema
from draftline.server.api.schema import Body, Items, Model, Stops
from draftline.text.conversation import Effort

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"\d{1,20}(?:\.\d{0,20})?"
_SPAN = re.compile(rf"({_NUMBER})({'|'.join(_UNITS)})")
_FOR_EVER = 10 * 365 * 86400  # seconds


def duration_seconds(given: float | str) -> float:
    """Takes seconds, or a duration as Go spells it, such as 1h30m. A negative one never ends."""
    if isinstance(given, str):
        text = given.removeprefix("-")
        if re.fullmatch(_NUMBER, text):
            given = float(given)
        elif text and len(text) < 100 and not _SPAN.sub("", text):
            total = sum(float(number) * _UNITS[unit] for number, unit in _SPAN.findall(text))
            given = total if text == given else -total
        else:
            raise ValueError("it should be seconds, or a duration such as 5m")
    return given if 0 <= given < _FOR_EVER else math.inf


def _lowered(given: Any) -> Any:
    return given.lower() if isinstance(given, str) else given


class Options(Model):
    model_config = ConfigDict(strict=False)  # Ollama takes 2.0 for 2
    refused: ClassVar[Mapping[str, tuple[object, ...]]] = {
        name: (off,) for name, off in NOT_IMPLEMENTED.items()
    }

    num_predict: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: Stops | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_last_n: int | None = None


class Called(openai_schema.Called):
    index: Any = None


class ToolCall(openai_schema.ToolCall):
    function: Called = Called()


class Message(Model):
    role: Annotated[Literal["system", "user", "assistant", "tool"], BeforeValidator(_lowered)]
    content: str = ""
    thinking: str | None = None
    images: Items[Any] = []
    tool_calls: Items[ToolCall] = []
    tool_name: str | None = None
    tool_call_id: str | None = None


class Tool(openai_schema.Tool):
    type: Literal["function"] = "function"


class Generation(Body):
    stream: bool = True
    options: Options = Options()
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | Effort | None = None
    keep_alive: Annotated[float | str, AfterValidator(duration_seconds)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0

    @property
    def keep_alive_seconds(self) -> float | None:
        return None if self.keep_alive is None else float(self.keep_alive)


class Chat(Generation):
    messages: Annotated[Items[Message], Field(max_length=10_000)] = []
    tools: Annotated[Items[Tool], Field(max_length=256)] = []
    truncate: bool = True


class Generate(Generation):
    refused: ClassVar[Mapping[str, tuple[object, ...]]] = {"template": ("",), "images": ([],)}

    prompt: str = ""
    system: str = ""
    suffix: str = ""
    raw: bool = False
    context: Annotated[Items[int], Field(max_length=300_000)] = []


class Show(Body):
    name: str | None = None
    verbose: Any = None
