"""The target's answers to the training prompts, stored as `draftline batch` stores them."""

import json
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from pathlib import Path

from draftline.batch.results import ResultsFile
from draftline.batch.rows import answer
from draftline.engine.handles import MAX_RUNNING
from draftline.logger import log
from draftline.prompts.rows import Prompt
from draftline.runtime import Runtime


def stored_answers(folder: Path, settings: str) -> dict[str, list[int]]:
    """The token ids for each row's key, from the files of any number of processes."""
    answers = {}
    for path in sorted(folder.glob("answers-*.jsonl")):
        with path.open("rb") as lines:
            for line in lines:
                with suppress(ValueError, KeyError, TypeError):  # a row that a kill cut short
                    row = json.loads(line)
                    if row["settings"] == settings:
                        answers[row["key"]] = row["token_ids"]
    return answers


def add_answers(
    runtime: Runtime,
    rows: Mapping[str, Prompt],
    results: ResultsFile,
    *,
    max_tokens: int,
    raw: bool,
    seconds: float,
    on_answer: Callable[[int], None],
) -> None:
    """Answers `rows` until they or the time run out."""
    end = time.monotonic() + seconds
    answers = answer(runtime, rows, {"max_tokens": max_tokens}, raw=raw, concurrency=MAX_RUNNING)
    with closing(answers):
        for done, (key, result) in enumerate(answers, 1):
            if isinstance(result, Exception):
                log.warning("leaving out the prompt at %s: %s", rows[key].place, result)
            else:
                results.add(key, rows[key], result.fields)
            on_answer(done)
            if done >= MAX_RUNNING and time.monotonic() > end:
                return
