"""Reads prompt files: Spec-Bench JSON Lines, JSON Lines of `prompt` or `messages`, or text."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftline.errors import UsageError
from draftline.text.chat import Message
from draftline.text.encoding import read_text

_BUILT_IN = Path(__file__).with_name("prompts.jsonl")
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*[{"\]]|\{\s*["\'}])')
_BETWEEN_RECORDS = re.compile(r"[\s,]*")


@dataclass(frozen=True)
class Prompt:
    id: str
    category: str
    content: str | list[Message]


def read_prompts(path: Path | None = None) -> list[Prompt]:
    """The prompts of a file, or the built-in ones. Plain text has one on each line."""
    path = path or _BUILT_IN
    text = read_text(path)
    if path.suffix.lower() in (".csv", ".tsv"):
        raise UsageError(f"{path} is a table; save its prompts as JSON Lines or one on each line")
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or _STARTS_AS_JSON.match(text):
        prompts = [_from_record(path, place, record) for place, record in _records(path, text)]
    else:
        lines = enumerate(map(str.strip, text.split("\n")), 1)
        prompts = [Prompt(f"line {number}", "all", line) for number, line in lines if line]
    if not prompts:
        raise UsageError(f"{path} holds no prompts; put one on each line")
    return prompts


def _records(path: Path, text: str) -> Iterator[tuple[str, object]]:
    """JSON values one after another, however they are laid out, and the items of arrays."""
    decoder, at, line, counted = json.JSONDecoder(), 0, 1, 0
    while (gap := _BETWEEN_RECORDS.match(text, at)) and gap.end() < len(text):
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        try:
            value, at = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is nested too deeply")
            raise UsageError(
                f"{path}, line {line}: this is not valid JSON ({cause}); mend or remove the record"
            ) from None
        if isinstance(value, list):
            yield from ((f"item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _from_record(path: Path, place: str, record: Any) -> Prompt:
    fields = record if isinstance(record, dict) else {"prompt": record}
    turns = fields.get("turns")
    first_turn = turns[0] if isinstance(turns, list) and turns else turns
    content = fields.get("messages") or fields.get("prompt") or first_turn
    is_chat = isinstance(content, list) and all(isinstance(it, dict) for it in content)
    if not content or not (is_chat or (isinstance(content, str) and content.strip())):
        raise UsageError(
            f'{path}, {place}: there is no prompt; give "prompt" (text), "messages" or "turns"'
        )
    if is_chat and len(content) > 1 and content[-1].get("role") == "assistant":
        content = content[:-1]  # the reference answer of a training set
    name = fields.get("question_id", fields.get("id", place))
    return Prompt(str(name), str(fields.get("category") or "all"), content)
