"""Reads CSV and TSV, as spreadsheets and programs write them."""

import csv
import io
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from draftline.errors import UsageError
from draftline.logger import log
from draftline.text.fields import PROMPT_FIELDS, field_name

_MAX_TITLE_LINES = 10
_DELIMITERS = ",;\t"
_PLAIN_HEADINGS = re.compile(r'"?(\w[\w ]*)?"?(?:[,;]"?(\w[\w ]*)?"?)+')
_WHOLE_CELL = re.compile(r'(?!").*|"(?:[^"]|"")*"')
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


def find_heading(text: str, usual: str | None) -> Heading | None:
    """The first line that names a prompt column. `usual` is the delimiter that the file's suffix
    implies. With none, the line must be hard to take for a sentence."""
    start = len(text) - len(text.lstrip())
    lines = text[text.rfind("\n", 0, start) + 1 :].split("\n", _MAX_TITLE_LINES + 1)
    for number, line in enumerate(lines[: _MAX_TITLE_LINES + 1], text.count("\n", 0, start) + 1):
        for delimiter in sorted(_DELIMITERS, key=lambda mark: mark != usual):
            cells = line.split(delimiter, 1000)
            is_plain = len(cells) > 1 and (delimiter == "\t" or _PLAIN_HEADINGS.fullmatch(line))
            if (usual or is_plain) and any(field_name(cell) in PROMPT_FIELDS for cell in cells):
                return Heading(number, delimiter)
    return None


def table_rows(text: str, heading: Heading) -> Iterator[tuple[Cells | UsageError, int]]:
    """Each row, and the line on which it starts."""
    *above, text = text.split("\n", heading.line - 1)
    if titles := [line for line in above if line.strip(' ,;\t"') and not line.startswith("sep=")]:
        log.warning("skipping what is above the table's headings, from %r", titles[0][:60])
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(
        io.StringIO(text),
        delimiter=heading.delimiter,
        quoting=csv.QUOTE_NONE
        if heading.delimiter == "\t" and _is_bare(text)
        else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=True,
    )
    line = heading.line
    try:
        columns = [cell.strip().strip('"') for cell in next(reader)]
        names = [field_name(column) for column in columns]
        if names.count("prompt") > 1:
            cause = f"the table's columns are {', '.join(columns):.100}"
            yield UsageError(f"{cause}; name exactly one of them prompt"), line
            return
        line = heading.line + reader.line_num
        for cells in reader:
            if any(map(str.strip, cells)):
                yield _row(columns, cells, heading.delimiter), line
            line = heading.line + reader.line_num
    except csv.Error as error:
        cause = f"the quotes from here on do not pair up ({error})"
        yield UsageError(f'{cause}; close them, and write a quote inside as ""'), line


def _is_bare(text: str) -> bool:
    """Programs that write tabs seldom quote. Spreadsheets do, and quotes close where cells do."""
    widths = {line.count("\t") for line in text.split("\n") if line}
    quoted = all(map(_WHOLE_CELL.fullmatch, re.split("[\t\n]", text)))
    return len(widths) == 1 and widths != {0} and not quoted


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
