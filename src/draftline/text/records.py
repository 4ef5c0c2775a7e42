"""Splits a file's text into records, whichever way it was saved: JSON, a table, or lines."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from draftline.errors import UsageError, one_line
from draftline.logger import log
from draftline.text.fields import PROMPT_FIELDS, field_name
from draftline.text.tables import find_heading, table_rows

_STARTS_AS_JSON = re.compile(r'\s*(\[\s*[{"\[\]]|\{\s*["\'}])')
_LINE_OF_JSON = re.compile(r'\s.*|[\[\]{}],?|[\[\]{}"].*[\[\]{},"]')
_PROMPT_KEY = re.compile(f"""["']({"|".join(PROMPT_FIELDS)}|prompts)["'] *:""")
_BETWEEN_RECORDS = re.compile(r"[\s,]*")
_ENDS_A_RECORD = re.compile(r"[ \t]*([\n,{]|$)")
_NEXT_RECORD = re.compile(r"\n(?=[^\s\]}])")
_LIST_FIELDS = ("prompts", "questions", "data", "rows", "examples", "instances")


class Record(NamedTuple):
    value: object
    """An error takes the place of one that cannot be read."""
    line: int
    item: int | None = None
    """Its place in a JSON array."""


def records_in(text: str, suffix: str) -> Iterator[Record]:
    if suffix in (".json", ".jsonl", ".ndjson") or _is_json(text):
        return _json_records(text)
    usual = {".csv": ",", ".tsv": "\t"}.get(suffix)
    if heading := find_heading(text, usual):
        return (Record(*row) for row in table_rows(text, heading))
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    records = [Record(line, number) for number, line in lines if line]
    if usual and records:
        cause = f"the table's columns are {records[0].value!r:.100}"
        return iter([Record(UsageError(f"{cause}; name one of them prompt"), records[0].line)])
    if len(records) > 1 and all("\t" in str(record.value) for record in records):
        log.warning("each line is one prompt, tabs and all; for a table, head a column prompt")
    return iter(records)


def _is_json(text: str) -> bool:
    """As opposed to prompts, one on each line, of which the first is about some JSON."""
    if not _STARTS_AS_JSON.match(text):
        return False
    lines = [line.rstrip() for line in text.split("\n") if line.strip()]
    votes = [bool(_LINE_OF_JSON.fullmatch(line)) for line in lines]
    return 2 * sum(votes) > len(votes) or bool(_PROMPT_KEY.search(lines[0]))


class _Uncounted(str):
    """JSONDecodeError counts the lines before each error, which is quadratic over many errors."""

    def count(self, *_: Any) -> int:
        return 0


def _json_records(text: str) -> Iterator[Record]:
    """Values one after another, however they are laid out, and the items of arrays. After one
    that is broken, it goes on at the next line that is not indented."""
    decoder, document = json.JSONDecoder(object_pairs_hook=_object), _Uncounted(text)
    end, line, counted = 0, 1, 0

    def advance(start: int) -> int:
        nonlocal line, counted
        gap = _BETWEEN_RECORDS.match(text, start)
        assert gap
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        return counted

    while (start := advance(end)) < len(text):
        try:
            value, end = decoder.raw_decode(document, start)
            if not _ENDS_A_RECORD.match(text, end):
                raise json.JSONDecodeError("Extra data", document, end)
        except (ValueError, RecursionError) as error:
            end = found.end() if (found := _NEXT_RECORD.search(text, start)) else len(text)
            cause, position = getattr(error, "msg", one_line(error)), getattr(error, "pos", start)
            is_inside = text[start] == "[" or position < end - 1
            where = line + is_inside * text.count("\n", start, position)
            yield Record(UsageError(f"this is not valid JSON ({cause}); mend or remove it"), where)
            continue
        if not isinstance(value, list) or is_conversation(value):
            yield from _unwrapped(value, line)
            continue
        item_end = start + 1
        for number in range(1, len(value) + 1):
            item, item_end = decoder.raw_decode(text, advance(item_end))
            yield Record(item, line, number)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        raise ValueError(
            f"{Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is there twice"
        )
    return value


def is_conversation(value: object) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(turn, dict) and _is_turn(turn) for turn in value)
    )


def _is_turn(turn: dict[str, Any]) -> bool:
    has_prompt = any(field_name(key) in PROMPT_FIELDS for key in turn)
    return ("role" in turn or turn.keys() >= {"from", "value"}) and not has_prompt


def _unwrapped(value: object, line: int) -> list[Record]:
    """The rows of `{"prompts": [...]}`. Its other fields hold for each of them."""
    names = {field_name(key): key for key in value} if isinstance(value, dict) else {}
    if isinstance(value, dict) and names.keys().isdisjoint(PROMPT_FIELDS):
        for key in (names[name] for name in _LIST_FIELDS if name in names):
            if isinstance(value[key], list):
                shared = {name: field for name, field in value.items() if name != key}
                rows = (row if isinstance(row, dict) else {"prompt": row} for row in value[key])
                return [Record(shared | row, line, item) for item, row in enumerate(rows, 1)]
    return [Record(value, line)]
