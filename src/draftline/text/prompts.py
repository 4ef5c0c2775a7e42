"""Reads prompt files for every command: Spec-Bench, `prompt` or `messages`, ShareGPT, or text."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from draftline.errors import UsageError
from draftline.text.chat import Message
from draftline.text.encoding import read_text
from draftline.text.records import records_in

_BUILT_IN = Path(__file__).with_name("prompts.jsonl")
_SPEAKERS = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant")
_NOT_UTF8 = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Prompt:
    id: str
    category: str
    content: str | list[Message]
    place: str = ""
    """Such as "line 3"."""
    record: Mapping[str, Any] = field(default_factory=dict, compare=False)
    number: int = 0
    """The one in `place`."""


def read_prompts(path: Path | None = None) -> list[Prompt]:
    """The prompts of a file, or the built-in ones. Plain text has one on each line."""
    prompts = []
    for row in read_rows(path or _BUILT_IN):
        if isinstance(row, UsageError):
            raise row
        prompts.append(row)
    return prompts


def read_rows(path: Path) -> list[Prompt | UsageError]:
    """The same, with an error in the place of each row that is bad."""
    text = read_text(path, "surrogateescape")
    rows: list[Prompt | UsageError] = []
    for value, line, item in records_in(text, path.suffix.lower()):
        try:
            rows.append(_from_record("item" if item else "line", item or line, value))
        except UsageError as error:
            where = f"line {line}" + (f", item {item}" if item else "")
            rows.append(UsageError(f"{path}, {where}: {error}"))
    if not rows:
        raise UsageError(f"{path} holds no prompts; put one on each line")
    return rows


def evenly_spaced(prompts: Sequence[Prompt], count: int) -> list[Prompt]:
    """At most `count`, evenly spaced, since files are often sorted by kind."""
    count = min(count, len(prompts))
    return [prompts[index * len(prompts) // count] for index in range(count)]


def _from_record(unit: str, number: int, record: Any) -> Prompt:
    if isinstance(record, UsageError):
        raise record
    if _NOT_UTF8.search(json.dumps(record, ensure_ascii=False)):
        raise UsageError("this is not UTF-8; save it as UTF-8")
    fields = record if isinstance(record, dict) else {"prompt": record}
    turns = fields.get("turns")
    first_turn = turns[0] if isinstance(turns, list) and turns else turns
    content = fields.get("messages") or fields.get("prompt") or first_turn
    content = content or _from_sharegpt(fields.get("conversations") or fields.get("conversation"))
    is_chat = isinstance(content, list) and all(isinstance(message, dict) for message in content)
    if not content or not (is_chat or (isinstance(content, str) and content.strip())):
        raise UsageError(
            'there is no prompt; give "prompt" (text), "messages", "turns" or "conversations"'
        )
    if is_chat and len(content) > 1 and content[-1].get("role") == "assistant":
        content = content[:-1]  # the reference answer of a training set
    place = f"{unit} {number}"
    name = fields.get("question_id", fields.get("id", place))
    return Prompt(str(name), str(fields.get("category") or "all"), content, place, fields, number)


def _from_sharegpt(turns: object) -> list[Message] | None:
    """The conversation up to the user's last turn."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        return None
    messages: list[Message] = []
    for number, turn in enumerate(turns, 1):
        speaker = str(turn.get("from", turn.get("role"))).lower()
        role, text = _SPEAKERS.get(speaker, speaker), turn.get("value", turn.get("content"))
        if role not in ("system", "user", "assistant") or not isinstance(text, str):
            raise UsageError(
                f'turn {number} is not text from "system", "human" or "gpt"; mend or remove it'
            )
        messages.append({"role": role, "content": text})
    while messages and messages[-1]["role"] != "user":
        messages.pop()
    return messages
