"""Writes the input's rows with their answers as CSV, from the results that lie beside it."""

import csv
import io
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path

from draftline.batch.results import ResultsFile, holds_results
from draftline.errors import UsageError
from draftline.prompts.rows import Prompt, Rows, columns_of, fields_of
from draftline.prompts.template import cell_text
from draftline.storage import replacing

_FORMULA = re.compile(r"\s*[=+@\uff1d\uff0b\uff0d\uff20-]|[\t\r]")
_NUMBER = re.compile(r"\s*[-+]?[\d.,\s]*%?")


def is_spreadsheet(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv")


class Spreadsheet:
    """It is given its results' time, so one that is newer than those has been edited."""

    def __init__(self, path: Path, rows: Rows) -> None:
        self._path, self._rows = path, rows
        self.results = path.with_name(f"{path.name}.jsonl")
        if any(prompt.is_api_request for prompt in rows.prompts):
            raise UsageError("a Batch API file has results of its own form; name a .jsonl file")
        if path.is_file() and not self.results.exists() and holds_results(path):
            path.replace(self.results)  # 2c96b27 wrote JSON Lines whatever the name
        if path.exists() and not (path.is_file() and self.results.exists()):
            raise UsageError(f"{path} exists, and is not this job's; name another file")
        self._written = self.results.stat().st_mtime_ns if path.exists() else 0

    def check_unedited(self, results: ResultsFile, prompts: Mapping[str, Prompt]) -> None:
        """A copy is newer too, but holds what would be written."""
        if self._path.exists() and (modified := self._path.stat().st_mtime_ns) > self._written:
            if self._path.read_bytes() != self._contents(results, prompts):
                raise UsageError(f"{self._path} has been edited; rename it, and run this again")
            self._written = modified

    def write(self, results: ResultsFile, prompts: Mapping[str, Prompt]) -> None:
        self.check_unedited(results, prompts)
        with replacing(self._path, private=False) as partial:
            partial.write_bytes(self._contents(results, prompts))
            if self._path.exists():
                shutil.copymode(self._path, partial)
            os.utime(partial, ns=(self.results.stat().st_mtime_ns,) * 2)

    def _contents(self, results: ResultsFile, prompts: Mapping[str, Prompt]) -> bytes:
        """A row that has no result gets an empty cell."""
        answers = {
            prompts[row["key"]].origin: row["message"]["content"]
            if "message" in row
            else row["text"]
            for row in results.rows()
            if row["key"] in prompts
        }
        delimiter = ";" if self._rows.table and self._rows.table.delimiter == ";" else ","
        delimiter = "\t" if self._path.suffix.lower() == ".tsv" else delimiter
        writer = csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=csv.QUOTE_ALL)
        writer.writerows([*map(_inert, row)] for row in self._table(answers))
        return text.getvalue().encode("utf-8-sig", "replace")  # Excel needs the byte-order mark

    def _table(self, answers: Mapping[tuple[int, int | None], str | None]) -> Iterator[list[str]]:
        records, table = self._rows.records, self._rows.table
        columns = table.columns if table else columns_of(records)
        headings = (f"answer {number}".removesuffix(" 1") for number in count(1))
        yield [*columns, next(name for name in headings if name not in map(str.lower, columns))]
        for record in records:
            fields = fields_of(record)
            cells = (
                table.as_written(record.line)
                if table
                else [cell_text(fields.get(name)) for name in columns]
            )
            cells, beyond = (cells + [""] * len(columns))[: len(columns)], cells[len(columns) :]
            yield [*cells, answers.get(record[1:]) or "", *filter(None, beyond)]


def _inert(cell: str) -> str:
    """A spreadsheet takes a cell that begins with an apostrophe for text."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
