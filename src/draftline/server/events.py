"""What a service takes and yields. None of it belongs to a wire protocol, and all of it pickles."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from draftline.engine.results import FinishReason, Stats
from draftline.server.errors import ApiError
from draftline.text.chat import Message
from draftline.text.output_parser import Part


@dataclass(frozen=True)
class Function:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None
    strict: bool = False


@dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: Sequence[Message]
    """As chat templates take them, with content as text. A call's arguments may be JSON text."""
    functions: Sequence[Function] = ()
    tool_choice: Literal["none", "auto", "required"] = "auto"
    required_function: str | None = None
    parallel_tool_calls: bool = True
    template_variables: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class TextPrompts:
    prompts: Sequence[str | list[int]]
    suffix: str = ""
    echo: bool = False


@dataclass(frozen=True, kw_only=True)
class ServiceRequest:
    input: Conversation | TextPrompts
    options: Mapping[str, Any]
    """Those of `LLM.generate` that the client gave. The model's own defaults fill in the rest, and
    `max_tokens` is by default the whole context."""
    n: int = 1
    """Answers to each prompt. Events number them prompt by prompt."""
    stream: bool = False
    """If not, events may be held back until the last."""
    every_pass: bool = False
    """Whether a pass that releases no text gives a Delta too."""


@dataclass(frozen=True)
class Opened:
    """Comes before prefill, for an answer to a conversation or to a prompt that is echoed."""

    index: int
    echo: str = ""


class ScoredToken(NamedTuple):
    data: bytes
    logprob: float
    top: Sequence[tuple[bytes, float]]
    offset: int  # in characters, from the start of a text prompt


@dataclass(frozen=True)
class Delta:
    """What one pass added to an answer."""

    index: int
    parts: Sequence[Part]
    logprobs: Sequence[ScoredToken] | None
    """If asked for. The token that ends an answer is not listed."""
    pieces: list[str]
    sources: list[str]


@dataclass(frozen=True, kw_only=True)
class Finished:
    """Follows an answer's last delta. It holds no text, and its times are on the wall clock."""

    index: int
    reason: FinishReason
    stats: Stats
    first_token_seconds: float
    decode_seconds: float
    drafts: Counter[str]
    """Passes in which each drafter had a token."""
    drafted: Counter[tuple[str, int]]
    """Tokens, by drafter and depth."""
    accepted: Counter[tuple[str, int]]


Event = Opened | Delta | Finished | ApiError
