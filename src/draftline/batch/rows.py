"""Runs the rows of a prompt file."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

from draftline.batch.options import row_options
from draftline.engine.request import Request
from draftline.engine.results import result_record
from draftline.engine.streams import as_completed
from draftline.errors import UsageError
from draftline.prompts.rows import Prompt
from draftline.runtime import Runtime
from draftline.sampling.params import GenerateOptions, SamplingParams


class Answer(NamedTuple):
    fields: Mapping[str, Any]
    """For the row of results."""
    tokens: int


Answers = Generator[tuple[str, Answer | Exception], None, None]
"""Each row's key, and its answer or its error, as it comes."""


def request_for(runtime: Runtime, prompt: Prompt, options: GenerateOptions, raw: bool) -> Request:
    """The row's own options take the place of these."""
    given: dict[str, Any] = dict(options) | row_options(prompt)
    return runtime.request(runtime.input_for(prompt, raw), SamplingParams(**given))


def answer(
    runtime: Runtime,
    rows: Mapping[str, Prompt],
    options: GenerateOptions,
    *,
    raw: bool,
    concurrency: int,
) -> Answers:
    refused: list[tuple[str, Exception]] = []

    def requests() -> Iterator[tuple[str, Request]]:
        for key, prompt in rows.items():
            try:
                yield key, request_for(runtime, prompt, options, raw)
            except UsageError as error:
                refused.append((key, error))

    with closing(as_completed(runtime.scheduler, requests(), concurrency)) as results:
        for key, result in results:
            while refused:
                yield refused.pop(0)
            if isinstance(result, Exception):
                yield key, result
            else:
                fields = {"prompt": rows[key].content} | result_record(result)
                yield key, Answer(fields, len(result.token_ids))
    yield from refused
