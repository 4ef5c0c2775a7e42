"""What commands show. Answers go to standard output, and everything else to standard error."""

import json
import logging
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from draftline.bench import environment
from draftline.engine.progress import OnProgress, PrefillProgress
from draftline.engine.results import Chunk, Result, Stats
from draftline.errors import DraftlineError
from draftline.logger import log
from draftline.runtime import Runtime
from draftline.terminal import printable

FORMAT_VERSION = 1

_BAR_AFTER_SECONDS = 0.5
_GREEN, _RED, _PLAIN = "\x1b[32m", "\x1b[31m", "\x1b[0m"
# The control characters that json.dumps leaves as they are.
_JSON_ESCAPES = {code: f"\\u{code:04x}" for code in range(0x7F, 0xA0)}


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def status(text: str) -> None:
    """Prints a note about progress, unless `--log-level` asks only for warnings or errors."""
    if log.isEnabledFor(logging.INFO):
        note(text)


def for_stdout(text: str) -> str:
    """Returns text that is safe for a terminal. A pipe or a file gets it unchanged."""
    return printable(text) if sys.stdout.isatty() else text


def print_json(value: object) -> None:
    print(json.dumps(value, ensure_ascii=False).translate(_JSON_ESCAPES), flush=True)


def saved(
    settings: Mapping[str, Any], loaded: Mapping[str, Any], results: Mapping[str, Any]
) -> dict[str, Any]:
    """A measurement as `--json` gives it."""
    header = {"format_version": FORMAT_VERSION, "settings": settings, **environment.record()}
    return {**header, "loaded": loaded, **results}


def figure(value: float | None, pattern: str) -> str:
    return "-" if value is None else pattern.format(value)


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], align: Any = "right"
) -> None:
    columns = [
        Column(printable(headers[0]), overflow="fold"),
        *(Column(header, justify=align) for header in headers[1:]),
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, padding=0)
    for row in rows:
        table.add_row(*map(printable, row))
    Console(markup=False, highlight=False, emoji=False).print(table)


@contextmanager
def stages() -> Iterator[Callable[[str, float], None]]:
    """A bar for each stage in turn, or a line for each where there is no terminal."""
    with progress_bar() as bar:
        task = bar.add_task("", total=1)

        def show(label: str, share: float) -> None:
            if bar.disable and label != bar.tasks[0].description:
                status(label)
            bar.update(task, description=label, completed=share, refresh=True)

        yield show


def progress_bar() -> Progress:
    """Drawn only on a terminal, and seldom, since drawing takes a core from the model."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        disable=not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO)),
    )


@contextmanager
def prefill_bar() -> Iterator[OnProgress | None]:
    """Appears once a prefill has taken a while. Gives None where there is no terminal."""
    bar = progress_bar()
    task = bar.add_task("")

    def show(progress: PrefillProgress) -> None:
        total, cached, processed, seconds = progress
        if processed == total:
            bar.live.stop()
        elif seconds >= _BAR_AFTER_SECONDS:
            label, done = f"prefilled {processed:,} of {total:,} tokens", processed - cached
            bar.update(task, description=label, total=total - cached, completed=done)
            bar.start()
            bar.refresh()

    try:
        yield None if bar.disable else show
    finally:
        bar.live.stop()


class _LoadingHandler(logging.Handler):
    def __init__(self, shown_level: int) -> None:
        super().__init__()
        self._shown_level = shown_level
        self.bar: Progress | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if not hasattr(record, "loading"):
            return note(self.format(record)) if record.levelno >= self._shown_level else None
        if self._shown_level > logging.INFO:
            return None
        model, share = record.loading
        if self.bar is None:
            self.bar = progress_bar()
            self.bar.add_task(f"loading {model}", total=1)
            if self.bar.disable:
                note(f"loading {model}")
            self.bar.start()
        self.bar.update(self.bar.task_ids[0], completed=share, refresh=True)
        if share == 1:
            self.close()

    def close(self) -> None:
        if self.bar and not self.bar.disable:
            self.bar.stop()
        self.bar = None


@contextmanager
def loading_progress() -> Iterator[None]:
    # The Hub client warns of each retry, which would bury our one line about the cause.
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    handler, level = _LoadingHandler(log.getEffectiveLevel()), log.level
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        log.setLevel(level)
        log.removeHandler(handler)
        handler.close()


def shown(stream: Generator[Chunk, None, None], show_drafts: bool) -> Generator[Chunk, None, None]:
    """Prints each chunk as it passes."""
    with closing(stream):
        for chunk in stream:
            coloured = map(_coloured, map(for_stdout, chunk.pieces), chunk.sources)
            text = "".join(coloured) if show_drafts else for_stdout(chunk.text)
            print(text, end="\n" if chunk.finish_reason else "", flush=True)
            yield chunk


def _coloured(piece: str, source: str) -> str:
    if not piece or source == "target":
        return piece
    return f"{_RED if source == 'corrected' else _GREEN}{piece}{_PLAIN}"


def fail_if_a_drafter_did(runtime: Runtime) -> None:
    """Requests go on without a drafter that raises, which would spoil a measurement of it."""
    for drafter in runtime.engine.drafters:
        if drafter.failure:
            note(drafter.failure.rstrip())
            raise DraftlineError(f"the drafter {drafter.name} failed, as above; mend it")


def closing_line(result: Result, max_tokens: int) -> str:
    if result.finish_reason != "length":
        return summary(result.stats)
    at_limit = result.stats.generated_tokens == max_tokens
    cause = f"--max-tokens {max_tokens}" if at_limit else "the end of the context"
    return f"{summary(result.stats)}; cut short by {cause}"


def summary(stats: Stats) -> str:
    parts = [f"{stats.generated_tokens} token{'s' * (stats.generated_tokens != 1)}"]
    if stats.target_passes:
        parts.append(f"{stats.tokens_per_second:.1f} tokens/s")
        parts.append(f"{stats.tokens_per_pass:.2f} tokens per target pass")
    kept = f"{stats.accepted_tokens} of {stats.drafted_tokens} drafted tokens kept"
    parts.append(
        "no drafts" if stats.acceptance is None else f"acceptance {stats.acceptance:.0%}, {kept}"
    )
    read = f"{stats.prompt_tokens - stats.cached_tokens} of {stats.prompt_tokens} prompt tokens"
    return ", ".join([*parts, f"read {read} in {stats.first_token_seconds:.2f} s"])
