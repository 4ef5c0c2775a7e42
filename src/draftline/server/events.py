"""What a service takes and yields. None of it belongs to a wire protocol, and all of it pickles."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from draftline.engine.progress import PrefillProgress
from draftline.engine.results import FinishReason, Part, Stats
from draftline.server.catalogue import Entry
from draftline.server.errors import ApiError
from draftline.text.conversation import Conversation


@dataclass(frozen=True, kw_only=True)
class TextPrompts:
    prompts: Sequence[str | list[int]]
    suffix: str = ""
    echo: bool = False
    add_special_tokens: bool = True


@dataclass(frozen=True)
class Turn:
    """A user's message, which a model with no chat template continues as plain text."""

    conversation: Conversation
    earlier_tokens: Sequence[int] = ()
    """They come before its prompt."""


@dataclass(frozen=True, kw_only=True)
class ServiceRequest:
    input: Conversation | TextPrompts | Turn
    options: Mapping[str, Any]
    """Those of `LLM.generate` that the client gave. The model's own defaults fill in the rest, and
    `max_tokens` is by default the whole context."""
    n: int = 1
    """Answers to each prompt. Events number them prompt by prompt."""
    stream: bool = False
    """If not, events may be held back until the last."""
    every_pass: bool = False
    """Whether a pass that releases no text gives a Delta too."""
    reports_progress: bool = False
    """Whether each pass of prefill gives an event."""
    truncate: bool = False
    """Whether a conversation that is too long loses its oldest turns, or else is refused."""
    tokenize_only: bool = False
    max_tokens_cap: int | None = None
    model: Entry | None = None
    keep_alive: float | None = None
    """Seconds for which a model that was loaded on demand stays afterwards."""


@dataclass(frozen=True)
class Tokenized:
    """The only event for a request that is `tokenize_only`. It is for the first prompt."""

    token_ids: Sequence[int]
    text: str
    context_length: int


@dataclass(frozen=True)
class Accepted:
    """Comes first, before prefill. Nothing is refused after it."""


@dataclass(frozen=True)
class Prefilling:
    """Comes before an answer is opened, if progress was asked for."""

    index: int
    progress: PrefillProgress


class Scored(NamedTuple):
    token_id: int
    data: bytes
    logprob: float


class ScoredToken(NamedTuple):
    token: Scored
    top: Sequence[Scored]
    offset: int  # in characters, from the start of a text prompt


@dataclass(frozen=True)
class Opened:
    """Comes with an answer's first token, or at the end of its prompt if it may have none."""

    index: int
    prompt_tokens: int
    cached_tokens: int
    echo: str = ""
    prompt_logprobs: Sequence[ScoredToken] = ()
    """If asked for. The first token has none, and its logprob here is 0."""


@dataclass(frozen=True)
class Delta:
    """What one pass added to an answer."""

    index: int
    parts: Sequence[Part]
    logprobs: Sequence[ScoredToken] | None
    """If asked for, those of the content's tokens."""
    pieces: list[str]
    sources: list[str]


@dataclass(frozen=True, kw_only=True)
class Finished:
    """Follows an answer's last delta. Its times are on the wall clock."""

    index: int
    reason: FinishReason
    stats: Stats
    stop_string: str | None
    reasoning_tokens: int
    queue_seconds: float
    first_token_seconds: float
    decode_seconds: float
    drafts: Counter[str]
    """Passes in which each drafter had a token."""
    drafted: Counter[tuple[str, int]]
    """Tokens, by drafter and depth."""
    accepted: Counter[tuple[str, int]]
    token_ids: Sequence[int] = ()
    """For a `Turn`, those of the prompt and the answer."""


AnswerEvent = Prefilling | Opened | Delta | Finished
Event = Accepted | AnswerEvent | Tokenized | ApiError
