"""A prompt file's rows, and what is said about those that are bad or only partly used."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

from draftline.errors import UsageError
from draftline.logger import log
from draftline.prompts.fields import field_name
from draftline.prompts.layouts import as_messages, is_api_request, named_fields, take_prompt
from draftline.prompts.records import Record, read_records
from draftline.prompts.tables import Cells, Table
from draftline.prompts.template import Template
from draftline.text.chat import Message
from draftline.text.conversation import ChatOptions

_BUILT_IN = Path(__file__).with_name("built_in.jsonl")
_NOT_UTF8 = re.compile("[\ud800-\udfff]")
_ID_FIELDS = ("question_id", "id", "task_id", "custom_id")
_MAX_REPEATS = 3
"""More rows than this with one fault get one message between them."""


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
    """Those that are no part of the content, by `field_name`. Later `turns` are among them."""
    had_answer: bool = False
    """Whether the row ended with an assistant's message, which `content` leaves out."""
    origin: tuple[int, int | None] = field(default=(0, None), compare=False)
    """Its record's line and item."""

    @property
    def is_api_request(self) -> bool:
        """Whether it is a row of an OpenAI Batch API file."""
        return is_api_request(self.record)

    def with_system(self, text: str) -> "Prompt":
        """Returns it with that system message, unless it has its own."""
        if self.is_api_request:
            raise UsageError("--system is not for a Batch API file; put it in each row's messages")
        if (messages := as_messages(self.content))[0]["role"] in ("system", "developer"):
            return self
        return replace(self, content=[{"role": "system", "content": text}, *messages])

    @property
    def chat_options(self) -> ChatOptions:
        names = ChatOptions.__annotations__.keys() & self.other_fields.keys()
        fields = {name: self.other_fields[name] for name in names}
        return cast("ChatOptions", {name: value for name, value in fields.items() if value != ""})


class Rows(NamedTuple):
    prompts: list[Prompt]
    errors: list[UsageError]
    bad: int
    """The number of rows that the errors cover."""
    records: list[Record]
    table: Table | None


def read_prompts(path: Path | None = None) -> list[Prompt]:
    """Returns the prompts of a file, or the built-in ones. Any bad row is an error."""
    prompts, errors, *_ = read_rows(path or _BUILT_IN)
    if errors:
        raise errors[0]
    return prompts


def read_rows(
    path: Path, *, whole_requests: bool = False, template: Template | None = None
) -> Rows:
    """With `whole_requests`, a row of a Batch API file has no `content`: its body may hold token
    ids, or several prompts. With a `template`, a row's other fields are data, and never options."""
    prompts, places = list[Prompt](), defaultdict[str, list[str]](list)  # by cause
    records, table = read_records(path, template.columns if template else ())
    if template and records:
        template.check(table.columns if table else columns_of(records))
    for record in records:
        try:
            prompts.append(_from_record(record, whole_requests, template))
        except (UsageError, RecursionError) as error:
            cause = str(error) if isinstance(error, UsageError) else "this is nested too deeply"
            item = f", item {record.item}" if record.item else ""
            places[cause].append(f"line {record.line}{item}")
    errors = []
    for cause, (first, *rest) in places.items():
        if len(rest) < _MAX_REPEATS:
            errors += [UsageError(f"{path}, {place}: {cause}") for place in (first, *rest)]
        else:
            errors.append(UsageError(f"{path}, {first} and {len(rest)} more rows: {cause}"))
    if not prompts:
        raise errors[0] if errors else UsageError(f"{path} holds no prompts; put one on each line")
    return Rows(prompts, errors, sum(map(len, places.values())), records, table)


def fields_of(record: Record) -> Mapping[str, Any]:
    if isinstance(record.value, UsageError):
        return {}
    return record.value if isinstance(record.value, dict) else {"prompt": record.value}


def columns_of(records: Iterable[Record]) -> list[str]:
    return [*dict.fromkeys(name for record in records for name in fields_of(record))]


def warn_of_unused_fields(prompts: Sequence[Prompt], used: Iterable[str] = ()) -> None:
    names = {name for prompt in prompts for name in prompt.other_fields}
    names = names.difference(used, ChatOptions.__annotations__)
    if shown := [repr(name[:60]) for name in sorted(names - {"turns"})]:
        more = f" and {len(shown) - 20} more" if len(shown) > 20 else ""
        log.warning("these fields of the prompts are not used: %s", ", ".join(shown[:20]) + more)
    if "turns" in names:
        log.warning("only the first of each prompt's turns is used")
    if answered := sum(prompt.had_answer for prompt in prompts):
        log.warning(
            "leaving out the assistant's final message in %d of %d rows; to go on from it, "
            "set continue_final_message in the row",
            answered,
            len(prompts),
        )


def evenly_spaced(prompts: Sequence[Prompt], count: int) -> list[Prompt]:
    """Returns at most `count`, evenly spaced, since files are often sorted by kind."""
    count = min(count, len(prompts))
    return [prompts[index * len(prompts) // count] for index in range(count)]


def _from_record(record: Record, whole_requests: bool, template: Template | None) -> Prompt:
    value, number = record.value, record.item or record.line
    if isinstance(value, UsageError):
        raise value
    if _NOT_UTF8.search(json.dumps(value, ensure_ascii=False)):
        raise UsageError("this is not UTF-8; save it as UTF-8")
    row = fields_of(record)
    if template:
        ids = [cell for name, cell in row.items() if field_name(name) in _ID_FIELDS]
        row = {"prompt": template.fill(row)} | ({"id": ids[0]} if ids else {})
    place = f"{'item' if record.item else 'line'} {number}"
    if whole_requests and is_api_request(row):
        return Prompt(str(row["custom_id"]), "all", "", place, row, number)
    fields = named_fields(row)
    name = next((fields.pop(key) for key in _ID_FIELDS if key in fields), place)
    category = str(fields.pop("category", None) or "all")
    content, had_answer = take_prompt(fields)
    row = row.with_numbers() if isinstance(row, Cells) else row
    return Prompt(str(name), category, content, place, row, number, fields, had_answer, record[1:])
