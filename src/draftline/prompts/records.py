"""Splits a file into records. Its suffix says whether it is JSON, a table, or lines of text."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from draftline.errors import UsageError, one_line
from draftline.logger import log
from draftline.prompts.conversations import is_conversation
from draftline.prompts.fields import PROMPT_FIELDS, field_name
from draftline.prompts.tables import Table, find_heading, read_table
from draftline.text.encoding import read_text

_JSON_LINES = (".jsonl", ".ndjson")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_OTHER_FORMATS = {
    *(".yaml", ".yml", ".toml", ".xml", ".html", ".rtf", ".docx", ".pdf"),
    *(".xlsx", ".xls", ".ods", ".parquet", ".arrow", ".gz", ".zip", ".zst"),
}
_LIST_FIELDS = ("prompts", "questions", "data", "rows", "examples", "instances")
_KEYS = "|".join([*PROMPT_FIELDS, *_LIST_FIELDS, "role"])
# A pipe has no suffix, so its first line tells: a bracket alone, an array, or a row with a prompt.
_FIRST_LINE_OF_JSON = re.compile(
    rf'\s*([\[{{]|\[ *["\[{{].*[\],]|\{{(?=.*"({_KEYS})" *:).*[}},\[]) *(\n|$)', re.IGNORECASE
)
_BETWEEN_VALUES = re.compile(r"[\s,]*")


class Record(NamedTuple):
    value: object
    """An error takes the place of one that cannot be read."""
    line: int
    item: int | None = None
    """Its place in a JSON array."""


def read_records(path: Path, columns: Collection[str] = ()) -> tuple[list[Record], Table | None]:
    """Returns the table too, if it is one. That is known by any of `columns`, if there are some.
    Raises UsageError for a fault that leaves no record to be trusted."""
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise UsageError(f"{path} is a {suffix} file, which is not read; save it as JSON or CSV")
    text = read_text(path, "surrogateescape" if suffix in _JSON_LINES else "strict")
    try:
        if suffix in (".json", *_JSON_LINES) or _FIRST_LINE_OF_JSON.match(text):
            return _json_records(text, is_document=suffix == ".json"), None
        if heading := find_heading(text, _DELIMITERS.get(suffix), columns):
            table = read_table(text, heading)
            return [Record(*row) for row in table.cells(columns)], table
    except UsageError as error:
        raise UsageError(f"{path}, {error}") from None
    lines = [Record(line, number) for number, line in _numbered_lines(text)]
    if len(lines) > 1 and all("\t" in str(record.value) for record in lines):
        log.warning("each line is one prompt, tabs and all; for a table, head a column prompt")
    return lines, None


def _numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    return (
        (number, line) for number, line in enumerate(map(str.strip, text.split("\n")), 1) if line
    )


def _json_records(text: str, is_document: bool) -> list[Record]:
    """A broken line of JSON Lines spoils only itself. In a document it spoils the whole."""
    try:
        return list(_values(text))
    except (ValueError, RecursionError) as error:
        if is_document or re.search(r"[\[{] *\n +\S", text):
            line = f"line {error.lineno}: " if isinstance(error, json.JSONDecodeError) else ""
            raise UsageError(f"{line}{_invalid(error)}") from None
    records = list[Record]()
    for number, line in _numbered_lines(text):
        try:
            records += list(_values(line, number))
        except (ValueError, RecursionError) as error:
            records.append(Record(_invalid(error), number))
    return records


def _invalid(error: Exception) -> UsageError:
    cause = error.msg if isinstance(error, json.JSONDecodeError) else one_line(error)
    return UsageError(f"this is not valid JSON ({cause}); fix or remove it")


def _values(text: str, line: int = 1) -> Iterator[Record]:
    """Yields values that follow one another, as jq writes them, and the items of arrays."""
    end = counted = 0

    def next_start(position: int) -> int:
        nonlocal line, counted
        gap = _BETWEEN_VALUES.match(text, position)
        assert gap
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        return counted

    while (start := next_start(end)) < len(text):
        value, end = _DECODER.raw_decode(text, start)
        if not isinstance(value, list) or is_conversation(value):
            yield from _unwrapped(value, line)
            continue
        item_end = start + 1
        for number in range(1, len(value) + 1):
            item, item_end = _DECODER.raw_decode(text, next_start(item_end))
            yield Record(item, line, number)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"{key!r:.60} is there twice")
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def _unwrapped(value: object, line: int) -> list[Record]:
    """Returns the rows of `{"prompts": [...]}`, whose other fields hold for each of them."""
    names = {field_name(key): key for key in value} if isinstance(value, dict) else {}
    if isinstance(value, dict) and names.keys().isdisjoint(PROMPT_FIELDS):
        for key in (names[name] for name in _LIST_FIELDS if name in names):
            if isinstance(value[key], list):
                shared = {name: field for name, field in value.items() if name != key}
                rows = (row if isinstance(row, dict) else {"prompt": row} for row in value[key])
                return [Record(shared | row, line, item) for item, row in enumerate(rows, 1)]
    return [Record(value, line)]
