"""Reads prompt files for every command, in the layouts of common datasets."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from draftline.errors import UsageError
from draftline.logger import log
from draftline.text.chat import Message
from draftline.text.encoding import read_text
from draftline.text.fields import CHAT_FIELDS, TASK_FIELDS, field_name
from draftline.text.records import is_conversation, records_in
from draftline.text.tables import Cells

_BUILT_IN = Path(__file__).with_name("prompts.jsonl")
_SPEAKERS = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant")
_NOT_UTF8 = re.compile("[\ud800-\udfff]")
_ID_FIELDS = ("question_id", "id", "task_id", "custom_id")
_JSON_CELLS = (
    *CHAT_FIELDS,
    "stop",
    "logit_bias",
    "response_format",
    "chat_template_kwargs",
    "tools",
)
_OTHER_FORMATS = {
    *(".yaml", ".yml", ".toml", ".xml", ".html", ".rtf", ".docx", ".pdf"),
    *(".xlsx", ".xls", ".ods", ".parquet", ".arrow", ".gz", ".zip", ".zst"),
}


@dataclass(frozen=True)
class Prompt:
    id: str
    category: str
    content: str | list[Message]
    place: str = ""
    """Such as "line 3"."""
    record: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The row as it was written."""
    number: int = 0
    """The one in `place`."""
    other_fields: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """Those that are no part of the prompt, by `field_name`. Later `turns` are among them."""

    @property
    def is_api_request(self) -> bool:
        """Whether it is a row of an OpenAI Batch API file."""
        return _is_api_request(self.record)


def read_prompts(path: Path | None = None) -> list[Prompt]:
    """The prompts of a file, or the built-in ones. Plain text has one on each line."""
    prompts = []
    for row in read_rows(path or _BUILT_IN):
        if isinstance(row, UsageError):
            raise row
        prompts.append(row)
    return prompts


def read_rows(path: Path, *, whole_requests: bool = False) -> list[Prompt | UsageError]:
    """The same, with an error in the place of each row that is bad. With `whole_requests`, a row
    of a Batch API file has no `content`: its body may hold token ids, or several prompts."""
    suffix, rows = path.suffix.lower(), list[Prompt | UsageError]()
    if suffix in _OTHER_FORMATS:
        raise UsageError(f"{path} is a {suffix} file, which is not read; save it as JSON or CSV")
    for value, line, item in records_in(read_text(path, "surrogateescape"), suffix):
        try:
            unit = "item" if item else "line"
            rows.append(_from_record(unit, item or line, value, whole_requests))
        except UsageError as error:
            where = f"line {line}" + (f", item {item}" if item else "")
            rows.append(UsageError(f"{path}, {where}: {error}"))
    if not rows:
        raise UsageError(f"{path} holds no prompts; put one on each line")
    return rows


def warn_of_unused_fields(prompts: Iterable[Prompt], used: Iterable[str] = ()) -> None:
    names = {name for prompt in prompts for name in prompt.other_fields}.difference(used)
    if shown := [repr(name[:60]) for name in sorted(names - {"turns"})]:
        more = f" and {len(shown) - 20} more" if len(shown) > 20 else ""
        log.warning("these fields of the prompts are not used: %s", ", ".join(shown[:20]) + more)
    if "turns" in names:
        log.warning("only the first of each prompt's turns is used")


def evenly_spaced(prompts: Sequence[Prompt], count: int) -> list[Prompt]:
    """At most `count`, evenly spaced, since files are often sorted by kind."""
    count = min(count, len(prompts))
    return [prompts[index * len(prompts) // count] for index in range(count)]


def as_messages(content: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": content}] if isinstance(content, str) else content


def _from_record(unit: str, number: int, value: Any, whole_requests: bool) -> Prompt:
    if isinstance(value, UsageError):
        raise value
    if _NOT_UTF8.search(json.dumps(value, ensure_ascii=False)):
        raise UsageError("this is not UTF-8; save it as UTF-8")
    record = value if isinstance(value, dict) else {"prompt": value}
    place = f"{unit} {number}"
    if whole_requests and _is_api_request(record):
        return Prompt(str(record["custom_id"]), "all", "", place, record, number)
    fields = _fields(record)
    name = next((fields.pop(key) for key in _ID_FIELDS if key in fields), place)
    category = str(fields.pop("category", None) or "all")
    content = _with_system(_take_prompt(fields), fields.pop("system", ""))
    record = record.with_numbers() if isinstance(record, Cells) else record
    return Prompt(str(name), category, content, place, record, number, fields)


def _is_api_request(record: Mapping[str, Any]) -> bool:
    return "custom_id" in record and isinstance(record.get("body"), dict)


def _fields(record: Mapping[str, Any]) -> dict[str, Any]:
    """By their usual names, without those that are null or, as pandas writes that, NaN."""
    pairs, fields = list(record.items()), dict[str, Any]()
    if _is_api_request(record):
        pairs = [pair for pair in pairs if pair[0] not in ("method", "url", "body")]
        pairs += record["body"].items()
    for key, value in pairs:
        name = field_name(key)
        if isinstance(record, Cells) and name in _JSON_CELLS and value.startswith(("[", "{")):
            with suppress(ValueError, RecursionError):
                value = json.loads(value) or value
        if value is not None and value == value and fields.setdefault(name, value) != value:
            raise UsageError(f"{name:.60} is given twice, once as {key:.60}; keep one")
    return fields


def _take_prompt(fields: dict[str, Any]) -> str | list[Message]:
    """Removes the fields that it uses."""
    order = ("messages", "prompt", *CHAT_FIELDS, *TASK_FIELDS)
    name = next((name for name in order if fields.get(name)), "")
    content = fields.pop(name, None)
    if name == "turns" and isinstance(content, list) and not is_conversation(content):
        content, *later = content
        fields |= {"turns": later} if later else {}
    if name in TASK_FIELDS and isinstance(content, str):
        # Alpaca's input follows its instruction, and so does Dolly's context.
        parts = (key for key in ("input", "context") if isinstance(fields.get(key), str))
        content = "\n\n".join([content, *filter(str.strip, map(fields.pop, parts))])
    if isinstance(content, str) and content.strip() and name not in CHAT_FIELDS[2:]:
        return content
    if content and isinstance(content, list) and all(isinstance(turn, dict) for turn in content):
        if name in CHAT_FIELDS[2:] or "role" not in content[0]:
            content = _from_sharegpt(content)
        elif len(content) > 1 and content[-1].get("role") == "assistant":
            content = content[:-1]  # the reference answer of a training set
        if content:
            return list(content)
    raise UsageError(
        'there is no prompt; give "prompt" (text), "messages", "turns" or "conversations"'
    )


def _with_system(content: str | list[Message], system: object) -> str | list[Message]:
    if not isinstance(system, str):
        raise UsageError(f"system must be text, not {system!r:.60}")
    messages, opening = as_messages(content), {"role": "system", "content": system}
    if not system.strip() or messages[0] == opening:
        return content
    if messages[0].get("role") == "system":
        raise UsageError("system differs from the conversation's own system message; keep one")
    return [opening, *messages]


def _from_sharegpt(turns: list[dict[str, Any]]) -> list[Message]:
    """The conversation up to the user's last turn."""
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
