"""What a request gives back."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby, zip_longest
from typing import Any, Literal, NamedTuple

from draftline.sampling.logprobs import TokenLogprob

__all__ = [
    "Chunk",
    "FinishReason",
    "Part",
    "PartKind",
    "Result",
    "Stats",
    "TokenLogprob",
    "ToolCall",
    "collect",
    "joined",
    "message_of",
    "result_record",
    "total",
]

FinishReason = Literal["stop", "length"]
PartKind = Literal[
    "reasoning_content", "content", "call_start", "arguments", "call", "abandoned", "unclosed"
]


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    id: str = field(compare=False)
    name: str
    arguments: dict[str, Any]


class Part(NamedTuple):
    """A piece of a chat's answer. "unclosed" says that the answer ended in the midst of its
    reasoning, all of which now comes again as the content.

    A "call_start" has a call's id and name, and pieces of its "arguments" follow as JSON. Then
    comes the whole "call", or else "abandoned", and the block's text as content."""

    kind: PartKind
    text: str = ""
    call: ToolCall | None = None


def joined(parts: Iterable[Part]) -> list[Part]:
    """The parts of a whole answer, with neighbouring text run together."""
    whole: list[Part] = []
    settled = (part for part in parts if part.kind not in ("call_start", "arguments", "abandoned"))
    for kind, run in groupby(settled, lambda part: part.kind):
        if kind == "unclosed":
            whole = [part for part in whole if part.kind != "reasoning_content"]
        else:
            whole += run if kind == "call" else [Part(kind, "".join(part.text for part in run))]
    return whole


class _Parts:
    parts: Sequence[Part]

    @property
    def reasoning_content(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "reasoning_content")

    @property
    def content(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "content")

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [part.call for part in self.parts if part.kind == "call" and part.call]


@dataclass(kw_only=True)
class Stats:
    """Counts and times for a request. Decoding is everything after the first token."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    """Prompt tokens that came from the prefix cache."""
    generated_tokens: int = 0
    decoded_tokens: int = 0
    target_passes: int = 0
    """Passes while decoding."""
    drafted_tokens: int = 0
    """Every draft token that was in a target pass."""
    checked_by_position: list[int] = field(default_factory=list)
    """How often a draft token was verified at each depth. Draft tokens after the first rejection,
    or after a stop, are not counted."""
    accepted_by_position: list[int] = field(default_factory=list)
    first_token_seconds: float = 0
    decode_seconds: float = 0
    """This includes the next two."""
    target_seconds: float = 0
    draft_seconds: float = 0
    """All of the drafters' time, their prefill included."""

    @property
    def accepted_tokens(self) -> int:
        return sum(self.accepted_by_position)

    @property
    def acceptance(self) -> float | None:
        """The share of verified positions at which the draft was right; None if there were none."""
        checked = sum(self.checked_by_position)
        return self.accepted_tokens / checked if checked else None

    @property
    def tokens_per_second(self) -> float | None:
        return self.decoded_tokens / self.decode_seconds if self.decode_seconds else None

    @property
    def tokens_per_pass(self) -> float | None:
        return self.decoded_tokens / self.target_passes if self.target_passes else None


@dataclass(frozen=True, kw_only=True)
class Chunk(_Parts):
    """The tokens that one target pass committed. Text can lag behind them, while a character or a
    possible stop string is incomplete."""

    token_ids: list[int]
    pieces: list[str]
    """The text that each token released."""
    sources: list[str]
    """For each token, the drafter that guessed it; else "corrected" if a guess was wrong there, or
    "target" if there was none."""
    logprobs: list[TokenLogprob] | None
    finish_reason: FinishReason | None
    """Set on the last chunk, as `stats` and `prompt_logprobs` are."""
    stats: Stats | None
    prompt_logprobs: list[TokenLogprob] | None = field(default=None, repr=False)
    parts: Sequence[Part] = field(default=(), repr=False)
    content_tokens: Sequence[int] = field(default=(), repr=False)
    """The places in the answer of the tokens that are now known to be content."""

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass(frozen=True, kw_only=True)
class Result(_Parts):
    """A whole answer. Two are equal if their output is, however long each took."""

    text: str
    """Without special tokens, and cut before any stop string."""
    token_ids: list[int]
    """Up to and including the EOS token, or the token that completed a stop string."""
    logprobs: list[TokenLogprob] | None
    finish_reason: FinishReason
    stats: Stats = field(compare=False)
    prompt_logprobs: list[TokenLogprob] | None = field(default=None, repr=False)
    parts: Sequence[Part] = field(default=(), repr=False, compare=False)

    @property
    def message(self) -> dict[str, Any]:
        """The answer as a message, to go on with the conversation."""
        return message_of(self.parts)


def message_of(parts: Iterable[Part]) -> dict[str, Any]:
    """A whole answer as a message."""
    answer = _Parts()
    answer.parts = joined(parts)
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
        for call in answer.tool_calls
    ]
    more = {"reasoning_content": answer.reasoning_content, "tool_calls": calls}
    given = {key: value for key, value in more.items() if value}
    return {"role": "assistant", "content": answer.content} | given


def collect(stream: Iterable[Chunk]) -> Result:
    """Joins the chunks of a whole stream."""
    chunks = list(stream)
    last = chunks[-1]
    assert last.finish_reason and last.stats
    return Result(
        text="".join(chunk.text for chunk in chunks),
        token_ids=[token for chunk in chunks for token in chunk.token_ids],
        logprobs=last.logprobs
        and [logprob for chunk in chunks for logprob in chunk.logprobs or ()],
        finish_reason=last.finish_reason,
        stats=last.stats,
        prompt_logprobs=last.prompt_logprobs,
        parts=joined(part for chunk in chunks for part in chunk.parts),
    )


def total(all_stats: Sequence[Stats]) -> Stats:
    sums: dict[str, Any] = {}
    for name in vars(Stats()):
        values = [getattr(stats, name) for stats in all_stats]
        by_position = isinstance(values[0], list)
        sums[name] = (
            list(map(sum, zip_longest(*values, fillvalue=0))) if by_position else sum(values)
        )
    return Stats(**sums)


def result_record(result: Result) -> dict[str, Any]:
    """A result as JSON, with the figures that `Stats` derives."""
    record = asdict(replace(result, parts=()))
    del record["parts"], record["prompt_logprobs"]
    if result.reasoning_content or result.tool_calls or result.content != result.text:
        record["message"] = result.message
    record["logprobs"] = result.logprobs and [logprob._asdict() for logprob in result.logprobs]
    for name in ("accepted_tokens", "acceptance", "tokens_per_second", "tokens_per_pass"):
        record["stats"][name] = getattr(result.stats, name)
    return record
