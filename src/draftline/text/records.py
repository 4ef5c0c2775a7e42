"""Splits a file's text into records, whichever way it was saved: JSON, a table, or lines."""

import csv
import io
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from draftline.errors import UsageError

_STARTS_AS_JSON = re.compile(r'\s*(\[\s*[{"\]]|\{\s*["\'}])')
_BETWEEN_RECORDS = re.compile(r"[\s,]*")
_ENDS_A_RECORD = re.compile(r"[ \t]*([\n,{]|$)")
_NEXT_RECORD = re.compile(r"\n(?=[^\s\]}])")
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,18})(\.\d+)?")
_STARTS_AS_TABLE = re.compile(r'(?i)\s*(?=.*\bprompt\b)"?\w+"?(?:[,;\t]"?\w+"?)+\n')
_WHOLE_CELL = re.compile(r'(?!").*|"(?:[^"]|"")*"')
_DELIMITERS = ",;\t"


class Record(NamedTuple):
    value: object
    """An error takes the place of one that cannot be read."""
    line: int
    item: int | None = None
    """Its place in a JSON array."""


def records_in(text: str, suffix: str) -> Iterator[Record]:
    if suffix in (".json", ".jsonl", ".ndjson") or _STARTS_AS_JSON.match(text):
        return _json_values(text)
    if suffix in (".csv", ".tsv") or _STARTS_AS_TABLE.match(text):
        return _table_rows(text, "\t" if suffix == ".tsv" else ",")
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    return (Record(line, number) for number, line in lines if line)


def _json_values(text: str) -> Iterator[Record]:
    """Values one after another, however they are laid out, and the items of arrays. After one
    that is broken, it goes on at the next line that is not indented."""
    decoder, at, line, counted = json.JSONDecoder(), 0, 1, 0

    def advance(start: int) -> int:
        nonlocal line, counted
        gap = _BETWEEN_RECORDS.match(text, start)
        assert gap
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        return counted

    while (start := advance(at)) < len(text):
        try:
            value, at = decoder.raw_decode(text, start)
            if not _ENDS_A_RECORD.match(text, at):
                raise json.JSONDecodeError("Extra data", text, at)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is nested too deeply")
            at = found.end() if (found := _NEXT_RECORD.search(text, start)) else len(text)
            broken = getattr(error, "lineno", line)
            where = broken if text[start] == "[" or getattr(error, "pos", at) < at - 1 else line
            yield Record(UsageError(f"this is not valid JSON ({cause}); mend or remove it"), where)
            continue
        if not isinstance(value, list):
            yield Record(value, line)
            continue
        end = start + 1
        for number in range(1, len(value) + 1):
            item, end = decoder.raw_decode(text, advance(end))
            yield Record(item, line, number)


def _table_rows(text: str, usual: str) -> Iterator[Record]:
    text = re.sub(r"^sep=.\n", "\n", text)  # Excel's hint
    heading = text.lstrip().partition("\n")[0]
    delimiter = max(
        _DELIMITERS, key=lambda mark: ("prompt" in _columns(heading.split(mark)), mark == usual)
    )
    # Programs that write tabs seldom quote. Spreadsheets do, and then quotes close where cells do.
    cells = re.split("[\t\n]", text)
    widths = {line.count("\t") for line in text.split("\n") if line}
    bare = delimiter == "\t" and len(widths) == 1 and not all(map(_WHOLE_CELL.fullmatch, cells))
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(
        io.StringIO(text),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if bare and widths != {0} else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=True,
    )
    columns, line = list[str](), 1
    try:
        for cells in reader:
            if columns and any(map(str.strip, cells)):
                yield Record(_table_row(columns, cells, delimiter), line)
            elif any(map(str.strip, cells)) and (columns := _columns(cells)).count("prompt") != 1:
                cause = f"the table's columns are {', '.join(columns):.100}"
                yield Record(UsageError(f"{cause}; name exactly one of them prompt"), line)
                return
            line = reader.line_num + 1
    except csv.Error as error:
        cause = f"the quotes from here on do not pair up ({error})"
        yield Record(UsageError(f'{cause}; close them, and write a quote inside as ""'), line)


def _table_row(columns: list[str], cells: list[str], delimiter: str) -> object:
    if any(map(str.strip, cells[len(columns) :])):
        return UsageError(
            f"there are {len(cells)} cells under {len(columns)} headings; put quotes around "
            f"any text that holds {delimiter!r}"
        )
    texts = ("prompt", "id", "category", "stop", "prediction", "cache_salt")
    return {
        name: json.loads(cell) if name not in texts and _NUMBER.fullmatch(cell) else cell
        for name, cell in zip(columns, cells, strict=False)
        if cell
    }


def _columns(cells: list[str]) -> list[str]:
    return [cell.strip().strip('"').lower() for cell in cells]
