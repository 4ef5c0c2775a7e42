"""Reads CSV and TSV, as spreadsheets and programs write them."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from draftline.errors import UsageError
from draftline.logger import log
from draftline.prompts.fields import PROMPT_FIELDS, field_name

_MAX_TITLE_LINES = 10
_DELIMITERS = ",;\t|"
_PLAIN_HEADINGS = re.compile(r'"?(\w[\w ]*)?"?(?:[,;]"?(\w[\w ]*)?"?)+')
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,18})(\.\d+)?")
_TEXT_COLUMNS = ("prompt", "id", "category", "stop", "prediction", "cache_salt")


class Cells(dict[str, str]):
    """The cells of one row that are not empty, by heading."""

    def with_numbers(self) -> dict[str, object]:
        """The form that is hashed into the keys of stored results, so it must not change."""
        return {
            name: json.loads(cell)
            if _NUMBER.fullmatch(cell) and name not in _TEXT_COLUMNS
            else cell
            for heading, cell in self.items()
            for name in [heading.lower()]
        }


class Heading(NamedTuple):
    line: int
    delimiter: str


def find_heading(
    text: str, default_delimiter: str | None, wanted: Collection[str] = ()
) -> Heading | None:
    """Returns the first line that names the `wanted` columns, or else a prompt column. A file whose
    suffix implies a delimiter must have one. In any other, it must not look like a sentence."""
    if wanted and (heading := _heading_with(wanted, text, default_delimiter)):
        return heading
    start = len(text) - len(text.lstrip())
    first = text.count("\n", 0, start) + 1
    lines = text[text.rfind("\n", 0, start) + 1 :].split("\n", _MAX_TITLE_LINES + 1)
    for number, line in enumerate(lines[: _MAX_TITLE_LINES + 1], first):
        for delimiter in sorted(_DELIMITERS, key=lambda mark: mark != default_delimiter):
            cells = line.split(delimiter, 1000)
            is_plain = len(cells) > 1 and (delimiter == "\t" or _PLAIN_HEADINGS.fullmatch(line))
            has_prompt = any(field_name(cell) in PROMPT_FIELDS for cell in cells)
            if has_prompt and not wanted and (default_delimiter or is_plain):
                return Heading(number, delimiter)
    if default_delimiter and text.strip():
        columns = f"the table's columns are {lines[0].strip()!r:.100}"
        remedy = "name one of them prompt, or use batch's --template"
        raise UsageError(
            f"line {first}: {columns}; {'name one in --template' if wanted else remedy}"
        )
    return None


def _heading_with(
    wanted: Collection[str], text: str, default_delimiter: str | None
) -> Heading | None:
    """A heading may be quoted, and span lines. A title of one cell may spell a column's name."""
    found: list[tuple[tuple[int, bool], Heading]] = []
    for delimiter in sorted(_DELIMITERS, key=lambda mark: mark != default_delimiter):
        reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), 1
        with suppress(csv.Error):
            for cells in islice(reader, _MAX_TITLE_LINES + 1):
                names = {*map(field_name, cells)} - {""}
                if (matches := len(names.intersection(wanted))) and (
                    default_delimiter or cells[1:]
                ):
                    found.append(((matches, len(names) > 1), Heading(line, delimiter)))
                line = reader.line_num + 1
    return max(found, key=lambda pair: pair[0])[1] if found else None


class Table(NamedTuple):
    columns: list[str]
    delimiter: str
    rows: dict[int, list[str]]
    """By the line on which each starts. Blank ones are left out."""
    lines: list[str]

    def as_written(self, line: int) -> list[str]:
        """Returns a row with the spaces that reading skips at the start of an unquoted cell."""
        cells = self.rows[line]
        span = self.lines[line - 1 : line + sum(cell.count("\n") for cell in cells)]
        spaced = next(csv.reader(span, delimiter=self.delimiter))
        stripped = [[cell.lstrip(" ") for cell in row] for row in (spaced, cells)]
        return spaced if stripped[0] == stripped[1] else cells  # else a space precedes a quote

    def cells(self, wanted: Collection[str]) -> Iterator[tuple[Cells | UsageError, int]]:
        """Yields each row by heading, and its line. Where some are `wanted`, others may repeat."""
        columns = [
            "" if wanted and field_name(name) not in wanted and name in self.columns[:at] else name
            for at, name in enumerate(self.columns)
        ]
        return ((_row(columns, row, self.delimiter), at) for at, row in self.rows.items())


def read_table(text: str, heading: Heading) -> Table:
    lines = io.StringIO(text).readlines()
    above, below = lines[: heading.line - 1], lines[heading.line - 1 :]
    if titles := [line for line in above if line.strip(' ,;\t"\n') and not line.startswith("sep=")]:
        log.warning("skipping what is above the table's headings, from %r", titles[0].rstrip()[:60])
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    delimiter, line = heading.delimiter, heading.line
    reader = csv.reader(below, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        columns, rows = [cell.strip() for cell in next(reader)], {}
        if [*map(field_name, columns)].count("prompt") > 1:
            cause = f"the table's columns are {', '.join(columns):.100}"
            raise UsageError(f"line {line}: {cause}; name exactly one of them prompt")
        line = heading.line + reader.line_num
        for cells in reader:
            if any(map(str.strip, cells)):
                rows[line] = cells
            line = heading.line + reader.line_num
        return Table(columns, delimiter, rows, lines)
    except csv.Error as error:
        raise UsageError(
            f"line {line}: the quotes from here on do not pair up ({error}); put quotes around "
            'the whole cell, and write a quote inside it as ""'
        ) from None


def _row(columns: list[str], cells: list[str], delimiter: str) -> Cells | UsageError:
    if any(map(str.strip, cells[len(columns) :])):
        return UsageError(
            f"there are {len(cells)} cells under {len(columns)} headings; put quotes around "
            f"any text that holds {delimiter!r}"
        )
    row = Cells()
    for column, cell in zip(columns, cells, strict=False):
        if cell and column and row.get(column, cell) != cell:
            return UsageError(f"two columns are named {column:.60}; rename or remove one")
        if cell:
            row[column] = cell
    return row
