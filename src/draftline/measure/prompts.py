"""Reads prompt files: Spec-Bench JSON Lines, JSON Lines of `prompt` or `messages`, or text."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from draftline.errors import UsageError
from draftline.text.chat import Message
from draftline.text.encoding import read_text

_BUILT_IN = Path(__file__).with_name("prompts.jsonl")
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*[{"\]]|\{\s*["\'}])')
_BETWEEN_RECORDS = re.compile(r"[\s,]*")
_ENDS_A_RECORD = re.compile(r"[ \t]*([\n,{]|$)")
_NEXT_RECORD = re.compile(r"\n(?=[^\s\]}])")
_NOT_UTF8 = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Prompt:
    id: str
    category: str
    content: str | list[Message]
    place: str = ""
    """Such as "line 3"."""
    record: Mapping[str, Any] = field(default_factory=dict, compare=False)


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
    if path.suffix.lower() in (".csv", ".tsv"):
        raise UsageError(f"{path} is a table; save its prompts as JSON Lines or one on each line")
    records: Iterable[tuple[str, object]]
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or _STARTS_AS_JSON.match(text):
        records = _records(text)
    else:
        lines = enumerate(map(str.strip, text.split("\n")), 1)
        records = ((f"line {number}", line) for number, line in lines if line)
    rows: list[Prompt | UsageError] = []
    for place, record in records:
        try:
            rows.append(_from_record(place, record))
        except UsageError as error:
            rows.append(UsageError(f"{path}, {place}: {error}"))
    if not rows:
        raise UsageError(f"{path} holds no prompts; put one on each line")
    return rows


def _records(text: str) -> Iterator[tuple[str, object]]:
    """JSON values one after another, however they are laid out, and the items of arrays. After
    one that is broken, it goes on at the next line that is not indented."""
    decoder, at, line, counted = json.JSONDecoder(), 0, 1, 0
    while (gap := _BETWEEN_RECORDS.match(text, at)) and gap.end() < len(text):
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        try:
            value, at = decoder.raw_decode(text, gap.end())
            if not _ENDS_A_RECORD.match(text, at):
                raise json.JSONDecodeError("Extra data", "", 0)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is nested too deeply")
            value = UsageError(f"this is not valid JSON ({cause}); mend or remove the record")
            at = found.end() if (found := _NEXT_RECORD.search(text, gap.end())) else len(text)
        if isinstance(value, list) and value:
            yield from ((f"item {number}", item) for number, item in enumerate(value, 1))
        elif value != []:
            yield f"line {line}", value


def _from_record(place: str, record: Any) -> Prompt:
    if isinstance(record, UsageError):
        raise record
    if _NOT_UTF8.search(json.dumps(record, ensure_ascii=False)):
        raise UsageError("this is not UTF-8; save it as UTF-8")
    fields = record if isinstance(record, dict) else {"prompt": record}
    turns = fields.get("turns")
    first_turn = turns[0] if isinstance(turns, list) and turns else turns
    content = fields.get("messages") or fields.get("prompt") or first_turn
    is_chat = isinstance(content, list) and all(isinstance(it, dict) for it in content)
    if not content or not (is_chat or (isinstance(content, str) and content.strip())):
        raise UsageError('there is no prompt; give "prompt" (text), "messages" or "turns"')
    if is_chat and len(content) > 1 and content[-1].get("role") == "assistant":
        content = content[:-1]  # the reference answer of a training set
    name = fields.get("question_id", fields.get("id", place))
    return Prompt(str(name), str(fields.get("category") or "all"), content, place, fields)
